"""What a chat template leaves out, and the flags that choose it, through the commands."""

import json
import re
import shutil

import pytest
from gguf import GGUFReader
from transformers import AutoTokenizer, GenerationConfig

from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.recipe import parse_settings
from tests import tiny
from tests.data.samples import chat, write

PLAIN = (
    "{% for m in messages if m.role in ['user', 'assistant'] %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
)
NAMES_ONLY = tiny.TEMPLATE.replace("{{ c.function.arguments | tojson }}", "")
NO_THOUGHTS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
QUESTION, ANSWER = chat("Hi", "Yes")


def calling(**arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": arguments}]}


LOSSES = {
    "reasoning_content": (PLAIN, [QUESTION, {**ANSWER, "reasoning_content": "Yes"}], {}),
    "critique": (PLAIN, [QUESTION, {**ANSWER, "critique": "It is short."}, QUESTION, ANSWER], {}),
    "images": (PLAIN, [{**QUESTION, "images": ["cat.png"]}, ANSWER], {}),
    "tool_calls": (PLAIN, [QUESTION, calling(city="Oslo"), QUESTION, ANSWER], {}),
    "tool_calls, text": (NAMES_ONLY, [QUESTION, calling(city="Oslo"), QUESTION, ANSWER], {}),
    "tool_calls, number": (NAMES_ONLY, [QUESTION, calling(days=3), QUESTION, ANSWER], {}),
    "tools": (PLAIN, [QUESTION, ANSWER], {"tools": [{"name": "f"}]}),
    "tool": (PLAIN, [QUESTION, {"role": "tool", "content": "Hi"}, ANSWER], {}),
    "system": (PLAIN, [{"role": "system", "content": "Hi"}, QUESTION, ANSWER], {}),
    "developer": (PLAIN, [{"role": "developer", "content": "Hi"}, QUESTION, ANSWER], {}),
    "enable_thinking": (PLAIN, [QUESTION, ANSWER], {"chat_template_kwargs": {"enable_thinking": False}}),
}


@pytest.fixture
def model(source, tmp_path):
    def save(tokenizer, name="model"):
        shutil.copytree(source(), tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return save


def data(folder, path, *flags, objective="finetune"):
    main(["data", "--model_name_or_path", folder, "--train_file", path, "--objective", objective, *flags])


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        data(*arguments)
    return capsys.readouterr().err


@pytest.mark.parametrize("case", LOSSES)
def test_what_the_template_leaves_out_is_refused_by_a_name_that_settles_it(case, model, tmp_path, capsys):
    name, (template, messages, columns) = case.partition(",")[0], LOSSES[case]
    rows = [{"messages": chat(f"Q{number}", "Yes")} for number in range(12)]
    rows[4] = {"messages": messages, **columns}
    folder, path = model(tiny.chat_tokenizer(template)), write(tmp_path / "a.jsonl", rows)
    said = refusal(capsys, folder, path)
    assert re.search(rf"a.jsonl, line 5 has .*'{name}'.*--chat_template .*--ignore_columns {name} ", said)
    data(folder, path, "--ignore_columns", name)
    assert "Left out by the chat template" not in capsys.readouterr().out
    data(folder, path, objective="distill")
    assert f"Left out by the chat template: '{name}', as in {path}, line 5" in capsys.readouterr().out


@pytest.mark.parametrize("template", [NO_THOUGHTS, PLAIN.replace("m.content", "m.content[:12]")])
def test_text_that_the_template_cuts_out_of_a_reply_is_refused(template, model, tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", [{"messages": chat("Hi", "<think>Hm.</think>Yes")}] * 12)
    said = refusal(capsys, model(tiny.chat_tokenizer(template)), path)
    assert "text in the 'content' of message 2 (assistant)" in said


def test_without_a_template_chats_and_reasoning_are_refused_until_one_is_given(source, tmp_path, capsys):
    chats = write(tmp_path / "a.jsonl", [{"messages": chat("Hi", "Yes")}] * 12)
    assert re.search("has no chat template.*--chat_template", refusal(capsys, source(), chats))
    rows = [{"prompt": "Hi", "reasoning": "Hm, well.", "response": "Yes"}] * 12
    path = write(tmp_path / "b.jsonl", rows)
    assert re.search(
        "'reasoning'.*--chat_template.*--ignore_columns reasoning", refusal(capsys, source(), path)
    )
    data(source(), path, "--chat_template", write(tmp_path / "t.jinja", tiny.THINKING_TEMPLATE))
    assert re.search(r"\n  loss +\d+  '\(Hm, well.\)Yes<end>'", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"messages": [QUESTION, {**ANSWER, "reasoning_content": "Hm"}, QUESTION, ANSWER]}, "'(Hm)Yes<end>'"),
        ({"messages": [{"role": "developer", "content": "No"}, QUESTION, ANSWER]}, "'[system]No<end>[user]"),
        ({"messages": [QUESTION, ANSWER], "reasoning": "Hm"}, "'(Hm)Yes<end>'"),
        (
            {"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"enable_thinking": False}},
            "[assistant]()'",
        ),
    ],
    ids=["earlier reasoning", "developer", "reasoning column", "arguments"],
)
def test_what_a_template_for_reasoning_can_take_is_trained_on(row, shown, model, tmp_path, capsys):
    template = tiny.THINKING_TEMPLATE.replace("in messages", "in messages if m.role != 'developer'")
    data(model(tiny.chat_tokenizer(template)), write(tmp_path / "a.jsonl", [row] * 12))
    assert shown in capsys.readouterr().out


def templated(folder, *flags):
    settings = parse_settings(["--model_name_or_path", folder, "--output_dir", "out", *flags])
    return settings.options.source()


@pytest.mark.parametrize(
    ("template", "arguments", "message"),
    [
        ("{% for m in messages %}\n{{ m.content }", "{}", "not valid Jinja on line 2"),
        ("{{ messages | no_such_filter }}", "{}", "no_such_filter"),
        ("{{ raise_exception('No chats') }}", "{}", "cannot render .*No chats"),
        ('{"chat_template": 1}', "{}", "leaves out what the user or the assistant says"),
        (PLAIN.replace("<end>", "<|im_end|>"), "{}", r"<\|im_end\|>, which is no token"),
        (tiny.THINKING_TEMPLATE, '{"enable_thinkng": false}', "use 'enable_thinking'"),
        (tiny.TEMPLATE, '{"tools": []}', "takes no argument 'tools'"),
        (tiny.THINKING_TEMPLATE, "enable_thinking=false", "not a JSON object"),
    ],
    ids=range(8),
)
def test_a_bad_template_or_argument_is_refused_at_once(template, arguments, message, source, tmp_path):
    flags = ["--chat_template", write(tmp_path / "t.jinja", template), "--chat_template_kwargs", arguments]
    with pytest.raises(QATError, match=message):
        templated(source(), "--objective", "finetune", "--train_file", "a.jsonl", *flags)


def test_a_template_is_taken_from_a_model_whose_special_tokens_are_there(source, model):
    named = {"default": PLAIN, "tool_use": tiny.TEMPLATE}
    taken = templated(source(), "--chat_template", model(tiny.chat_tokenizer(named)))
    assert taken.tokenizer().chat_template == named
    assert taken.side_files["additional_chat_templates/tool_use.jinja"] == tiny.TEMPLATE.encode()
    for name, message in {
        model(tiny.bos_tokenizer("<s>" + PLAIN), "other"): r"needs the special tokens \['<s>'\]",
        source(): "has no chat template",
        "chatml": "neither a file nor a model",
        "lost.jinja": "cannot be read",
    }.items():
        with pytest.raises(QATError, match=message):
            templated(source(), "--chat_template", name)


def test_the_saved_model_and_its_exports_are_served_as_trained(tmp_path):
    folder, out, tokenizer = tmp_path / "model", tmp_path / "out", tiny.bos_tokenizer(None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<stop>"]})
    tokenizer.save_pretrained(folder)
    tiny.build("llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write(folder / "tokenizer_config.json", json.dumps({**settings, "chat_template": "stale"}))
    write(folder / "chat_template.json", '{"chat_template": "stale"}')
    write(folder / "additional_chat_templates/tool_use.jinja", "stale")
    template = write(tmp_path / "t.jinja", tiny.THINKING_TEMPLATE.replace("<end>", "<stop>"))
    config = write(tmp_path / "c.yaml", "chat_template_kwargs:\n  enable_thinking: false\n")
    path = write(tmp_path / "a.jsonl", [{"messages": chat(f"Q{number}", "Yes")} for number in range(12)])
    main(
        [
            *("train", "--model_name_or_path", str(folder), "--output_dir", str(out), "--train_file", path),
            *("--objective", "finetune", "--chat_template", template, "--config", config),
            *("--max_steps", "2", "--max_new_tokens", "2", "--learning_rate", "1e-2"),
            *("--target", "gguf", "gptq"),
        ]
    )
    stop = tokenizer.convert_tokens_to_ids("<stop>")
    for saved in out, out / "gptq":
        served = AutoTokenizer.from_pretrained(saved)
        prompts = [
            served.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False, **arguments)
            for arguments in ({}, {"enable_thinking": True})
        ]
        assert prompts == ["<s>[user]Hi<stop>[assistant]()", "<s>[user]Hi<stop>[assistant]"]
        assert GenerationConfig.from_pretrained(saved).eos_token_id == [0, stop]
        assert not any(b"stale" in file.read_bytes() for file in saved.rglob("*.j*"))
    fields = GGUFReader(out / "model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == served.chat_template
    assert fields["tokenizer.ggml.eot_token_id"].contents() == stop

    again = ["--objective", "finetune", "--train_file", path, "--chat_template_kwargs"]
    same, other = (
        templated(str(out), *again, json.dumps({"enable_thinking": each})).tokenizer()
        for each in (False, True)
    )
    assert same.chat_template == served.chat_template
    assert other.chat_template == served.chat_template.replace("= False", "= True")
