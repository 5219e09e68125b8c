"""Prompts, worst chats and tasks, through the commands."""

import html
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATTrainer, load_packed
from hf_qat.cli import main
from tests import tiny
from tests.evaluation.local_tasks import write_task

TOKENIZER = tiny.chat_tokenizer()
ODD = ("Who is Zebedee?", "QXJ#ZV%K")
PROMPTS = ["Open /home/ada/secret <b>", "Say 2"]


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write_rows(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def alone(model, text, new_tokens=6):
    tokens, new = TOKENIZER.encode(text), []
    while len(new) < new_tokens and 0 not in new:
        new.append(int(tiny.logits(model, torch.tensor([tokens + new]))[0, -1].argmax()))
    return {"text": TOKENIZER.decode(new, skip_special_tokens=True), "is_cut": 0 not in new}


def train(folder, *flags, output=None):
    words = ["--model_name_or_path", folder / "source", "--output_dir", output or folder / "out"]
    words += ["--objective", "finetune", "--train_file", folder / "train.jsonl", "--learning_rate", 3e-3]
    words += ["--eval_file", folder / "test.jsonl", "--max_steps", 6, "--max_new_tokens", 6]
    main(["train", *map(str, [*words, *flags])])


def findings_in(folder):
    return json.loads((folder / "run.json").read_text())["findings"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of a fine-tune that was given prompts. One scored chat is unlike all that it learned."""
    folder = tmp_path_factory.mktemp("evidence")
    tiny.build("llama").save_pretrained(folder / "source")
    TOKENIZER.save_pretrained(folder / "source")
    chats = [chat(f"Say {number}", "yes yes") for number in range(47)]
    write_rows(folder / "train.jsonl", [{"messages": each} for each in chats[:40]])
    scored = [*chats[40:43], chat(*ODD), *chats[43:]]
    write_rows(folder / "test.jsonl", [{"messages": each} for each in scored])
    (folder / "prompts.txt").write_text("\n\n".join(PROMPTS))
    train(folder, "--prompts", folder / "prompts.txt")
    return folder


@pytest.fixture(scope="module")
def models(folder):
    reference = AutoModelForCausalLM.from_pretrained(folder / "source")
    return {"reference": reference, "model": load_packed(folder / "out", dtype=torch.float32)}


@pytest.fixture
def finished(folder, tmp_path):
    return shutil.copytree(folder / "out", tmp_path / "out")


def test_the_report_has_the_prompts_and_the_worst_chats_answered_by_both_models(folder, models):
    findings, page = findings_in(folder / "out"), (folder / "out/report.html").read_text(encoding="utf-8")
    worst = findings["worst"]
    assert [each["place"] for each in findings["prompts"]] == ["prompts.txt, line 1", "prompts.txt, line 3"]
    assert (worst[0]["place"], worst[0]["expected"]) == ("test.jsonl, line 4", f"{ODD[1]}<end>")
    perplexities = [each["figures"]["perplexity"] for each in worst]
    assert len(worst) == 5 and perplexities == sorted(perplexities, reverse=True)
    for prompt, found in zip([*PROMPTS, ODD[0]], [*findings["prompts"], worst[0]], strict=True):
        for side, model in models.items():
            assert found[side] == alone(model, f"[user]{prompt}<end>[assistant]")
        assert found["model"] != found["reference"] and html.escape(prompt) in page
    assert ODD[1] in page and str(folder) not in page + json.dumps(findings)


def test_no_text_of_the_user_s_reaches_the_hub(folder, finished, hub):
    train(folder, "--push_to_hub", "--hub_model_id", "me/model", output=finished)
    files = hub.repositories["me/model"].files
    assert b"Quality of each candidate" in files["report.html"] and ODD[1] in (
        finished / "report.html"
    ).read_text("utf-8")
    private = [*ODD, "secret", "yes yes", "Say 4", str(folder)]
    assert not [(name, text) for name in files for text in private if text.encode() in files[name]]


def test_a_later_trainer_in_the_folder_uploads_none_of_it(finished, prepare, hub):
    shutil.copytree(finished, finished.parent / "copy").rename(finished / "earlier")
    arguments = tiny.arguments(finished, hub_model_id="me/model")
    QATTrainer(model=prepare(), args=arguments, train_dataset=tiny.dataset()).push_to_hub()
    files = hub.repositories["me/model"].files
    assert {"run.json", "earlier/run.json", "earlier/report.html"} <= files.keys()
    assert not [name for name in files for text in (*ODD, "secret") if text.encode() in files[name]]


def test_a_fine_tune_that_misses_max_kl_is_not_told_to_learn_more(folder, finished, capsys):
    with pytest.raises(SystemExit, match="3"):
        train(folder, "--max_kl", 1e-6, output=finished)
    assert "try a higher --distill_weight" in capsys.readouterr().err


def test_a_finished_run_gains_tasks_and_keeps_its_model_if_they_fail(folder, finished, tmp_path, capsys):
    weights, earlier = (finished / "model.safetensors").read_bytes(), findings_in(finished)
    (tmp_path / "new.txt").write_text("Hello")
    too_long = {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 100}}
    failing = write_task(tmp_path, "write", [{"text": "a", "written": "b"}], **too_long)
    with pytest.raises(SystemExit, match="2"):
        train(folder, "--prompts", tmp_path / "new.txt", "--tasks", failing, output=finished)
    assert "The model is saved" in capsys.readouterr().err
    assert [each["prompt"] for each in findings_in(finished)["prompts"]] == ["Hello"]

    for is_new in True, False:
        train(folder, "--tasks", write_task(tmp_path), "--task_limit", 4, output=finished)
        said = capsys.readouterr()
        assert "| pick (acc) |" in said.out
        assert ("Running loglikelihood" in said.err) == is_new
    findings = findings_in(finished)
    assert findings["tasks"][0]["questions"] == 4 and findings["worst"] == earlier["worst"]
    assert "Flipped" in (finished / "report.html").read_text("utf-8")
    assert (finished / "model.safetensors").read_bytes() == weights


def test_eval_answers_each_kind_of_row_and_runs_tasks(folder, models, tmp_path, capsys):
    rows = {
        "[user]One<end>[assistant]": ({"id": 1, "prompt": "One"}, None),
        "[system]Be<end>[user]Two<end>[assistant]": ({"system": "Be", "Question": "Two", "answer": 2}, "2"),
        "[user]Add\n\n1+2<end>[assistant]": ({"instruction": "Add", "input": "1+2", "output": ""}, None),
        "[user]a<end>[assistant]b<end>[user]c<end>[assistant]": ({"messages": chat(*"abcd")}, "d"),
        "[user]Five<end>[assistant]": ({"messages": chat("Five")}, None),
        "Once up": ({"prompt": "Once up", "completion": "on"}, "on"),
    }
    file = write_rows(tmp_path / "rows.jsonl", [row for row, _ in rows.values()])
    words = [folder / "out", "--reference", folder / "source", "--prompts", file, "--max_new_tokens", 6]
    words = ["eval", *map(str, words), "--tasks", write_task(tmp_path), "--task_limit", "4"]
    main([*words, "--text", str(folder / "test.jsonl"), "--json"])
    result = json.loads(capsys.readouterr().out)
    for (text, (_, expected)), found in zip(rows.items(), result["prompts"], strict=True):
        assert {side: alone(model, text) for side, model in models.items()}.items() <= found.items()
        assert found["expected"] == expected
    assert result["tasks"][0]["task"] == "pick" and result["perplexity"] > 1
    main(words)
    said = capsys.readouterr().out
    assert "rows.jsonl, line 2\n  prompt:    system: Be\n" in said and "| pick (acc) |" in said


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.txt", "Hi\n" * 101, "over 100 prompts"),
        ("p.txt", "Hi\n" + "long " * 9, "p.txt, line 2 is a prompt of 62 tokens"),
        ("p.txt", "\n \n", "no prompt"),
        ("p.jsonl", '{"prompt": "Hi"}\n{"ask": "Hi"}', "p.jsonl, line 2 has no prompt among ['ask']"),
        ("t.yaml", "task: [", "cannot be loaded"),
    ],
)
def test_bad_prompts_and_tasks_are_refused_before_any_work(folder, tmp_path, capsys, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match="2"):
        train(
            folder, "--tasks" if name == "t.yaml" else "--prompts", tmp_path / name, output=tmp_path / "out"
        )
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()
