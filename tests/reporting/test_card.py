import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_qat import QATConfig
from hf_qat.formats.ancestor import Ancestor
from hf_qat.formats.source import Source
from hf_qat.loading.load import load_trainable
from hf_qat.recipe import parse_settings
from hf_qat.reporting.card import run_card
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
    for folder, relation in (baseline, "finetune"), (int4, "quantized"):
        data = ModelCard.load(folder / "README.md").data
        assert (data.license, data.base_model, data.base_model_relation) == (
            "apache-2.0",
            "org/model",
            relation,
        )
    assert "int4" not in ModelCard.load(baseline / "README.md").data.tags


@pytest.mark.parametrize("is_baseline", [False, True])
def test_markup_stays_text_and_nothing_private_is_written(is_baseline, source, saved):
    run = runs.awkward()
    card, tokens = parsed(source() if is_baseline else saved, run, Ancestor(run.source))
    assert not [secret for secret in runs.PRIVATE if secret in card.content]
    assert card.data.eval_results[0].dataset_name.startswith(runs.MARKUP) and card.data.base_model is None

    inline = [child for token in tokens for child in token.children or []]
    assert not {child.type for child in inline} & {"html_inline", "link_open", "image"}
    assert sum(runs.MARKUP in child.content for child in inline if child.type == "text") == 4
    fences = [token for token in tokens if token.type == "fence"]
    assert [fence.info for fence in fences] == ["python", "bash"]
    assert runs.MARKUP in shlex.split(fences[1].content)
