import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_qat import QATConfig
from hf_qat.evaluation.findings import Answer, Answered, Findings, TaskScore
from hf_qat.evaluation.scores import Scores
from hf_qat.integrations.transformers.load import load_trainable
from hf_qat.recipe import parse_settings
from hf_qat.reporting.card import run_card
from hf_qat.reporting.table import SHIPPED, Result, Table
from hf_qat.serialization.ancestor import Ancestor
from hf_qat.serialization.source import Source
from tests.reporting import runs


def parsed(folder, run, ancestor):
    card = ModelCard(run_card(Path(folder), run, ancestor))
    return card, MarkdownIt().enable("table").parse(card.text)


@pytest.fixture
def saved(prepare, tmp_path):
    prepare().save_pretrained(tmp_path)
    return tmp_path


def test_results_are_in_the_metadata_and_the_command_parses_to_the_settings(saved):
    run = runs.plain()
    run.settings.update(symmetric=False, modules_to_not_convert=["a", "b c"], learning_rate=1e-5)
    card, tokens = parsed(saved, run, Ancestor("org/model", "c" * 40))
    measured = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert measured == {"perplexity": 21.0, "kl": 0.0625, "top1_agreement": 0.875}
    assert "max_size missed: 100.0 MB against a limit of 90.0 MB" in card.text and "model.gguf" in card.text

    words = shlex.split(next(token.content for token in tokens if token.info == "bash").replace("\\\n", ""))
    assert words[:3] == ["accelerate", "launch", "recipes/int4.py"]
    assert parse_settings(words[3:]).given == {**run.settings, "output_dir": "out"}


def test_ancestor_and_licence_pass_down_a_chain_of_local_runs(source, tmp_path):
    original, baseline, int4 = (tmp_path / name for name in ("source", "baseline", "int4"))
    for folder in original, baseline:
        shutil.copytree(source(), folder)
    (original / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: [org/model]\n---\n")
    run = runs.plain(is_baseline=True, objective="finetune")
    (baseline / "README.md").write_text(run_card(baseline, run, Source.open(original).ancestor))
    load_trainable(str(baseline), QATConfig()).save_pretrained(int4)
    (original / "README.md").write_text(
        "---\nlicense: apache-2.0\nbase_model: org/model\nbase_model_relation: quantized\n---\n"
    )
    load_trainable(str(original), QATConfig()).save_pretrained(copy := tmp_path / "copy")
    for folder, relation in (baseline, "finetune"), (int4, "finetune"), (copy, "quantized"):
        data = ModelCard.load(folder / "README.md").data
        assert (data.license, data.base_model) == ("apache-2.0", "org/model")
        assert data.base_model_relation == relation
    assert "int4" not in ModelCard.load(baseline / "README.md").data.tags
    assert "# baseline in INT4" in ModelCard.load(int4 / "README.md").text  # not a copy of org/model


@pytest.mark.parametrize("is_baseline", [False, True])
def test_markup_stays_text_and_nothing_private_is_written(is_baseline, source, saved):
    run = runs.awkward()
    card, tokens = parsed(source() if is_baseline else saved, run, Ancestor(run.source))
    assert not [secret for secret in runs.PRIVATE if secret in card.content]
    assert card.data.eval_results[0].dataset_name.startswith(runs.MARKUP) and card.data.base_model is None

    inline = [child for token in tokens for child in token.children or []]
    assert not {child.type for child in inline} & {"html_inline", "link_open", "image"}
    assert sum(runs.MARKUP in child.content for child in inline if child.type == "text") == 3
    fences = [token for token in tokens if token.type == "fence"]
    assert [fence.info for fence in fences] == ["python", *["sh"] * 7 * (not is_baseline), "bash"]
    assert runs.MARKUP in shlex.split(fences[-1].content)


def with_lineage(folder, **facts):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["hf_qat"]["settings"] |= facts
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("is_baseline", [False, True])
@pytest.mark.parametrize("kept", ["trained", "round-to-nearest"])
def test_only_a_model_that_was_trained_is_called_fine_tuned(saved, source, kept, is_baseline):
    run = runs.plain(objective="finetune", kept=kept, is_baseline=is_baseline)
    card, _ = parsed(source() if is_baseline else saved, run, Ancestor("org/model", "c" * 40))
    is_trained = kept == "trained"
    assert ("fine-tuned" in card.content) == ("relation: finetune" in card.content) == is_trained
    assert ("learned nothing" in card.text) != is_trained


def test_a_requantized_fine_tune_names_its_models_and_no_float_reference(saved):
    with_lineage(saved, fine_tuned=True, continued_from=["int8", "int4"])
    results = runs.plain().tables[0].results
    run = runs.plain([replace(results[0], stage=SHIPPED), *results[1:]])
    card, _ = parsed(saved, run, Ancestor("org/model", "c" * 40))
    assert card.data.base_model_relation == "finetune" and "fine-tuned and quantized" in card.text
    assert "from the quantized int4, which was made from int8" in card.text
    scores = card.text.partition("## Results")[2]
    assert "as shipped" in scores and "float" not in scores


def test_each_file_and_task_has_its_figures_and_no_chat_is_shown(saved):
    def table(name, perplexity):
        scores = Scores(0.5, perplexity, 0.75, 0.01, 0.25, 0.02)
        results = [Result("float", 400, replace(scores, perplexity=9.0)), Result("trained", 100, scores)]
        return Table(name, "the replies of 20 chats", name, results)

    answered = [Answered("a.jsonl:1", "secret", "secret", Answer("secret"), Answer("secret"))]
    findings = Findings(
        answered, answered, [TaskScore("sums", "acc", 40, 0.75, 0.07, 0.5, 0.08, 0.25, 0, 0.25)]
    )
    run = runs.plain(tables=[table("한글.jsonl", 3.0), table("日本.jsonl", 4.0)], findings=findings)
    card, _ = parsed(saved, run, Ancestor("org/model", "c" * 40))
    found = {
        (
            each.dataset_name,
            each.metric_value,
            each.metric_args["standard_error"],
            each.dataset_args["measure"],
        )
        for each in card.data.eval_results
        if each.metric_type in ("perplexity", "acc")
    }
    assert found == {
        ("한글.jsonl", 3, 0.25, "the replies of 20 chats"),
        ("日本.jsonl", 4, 0.25, "the replies of 20 chats"),
        ("sums", 0.5, 0.08, "40 questions"),
    }
    assert all(figure in card.text for figure in ("3.000 ± 0.250", "4.000 ± 0.250", "50.0% ± 8.0%"))
    assert "secret" not in card.content
