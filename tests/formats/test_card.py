import re

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants

from hf_qat import QATConfig
from hf_qat.formats.card import is_ours, write_card
from hf_qat.formats.folder import require_manifest
from hf_qat.formats.hub import find_origin
from tests import tiny


@pytest.mark.parametrize(
    ("architecture", "auto_class", "task"),
    [
        ("gpt2", "AutoModelForCausalLM", "text-generation"),
        ("bert", "AutoModelForMaskedLM", "fill-mask"),
        ("bert", "AutoModelForSequenceClassification", "text-classification"),
        ("bert", "AutoModel", None),
    ],
)
def test_the_cards_code_loads_the_model_and_remakes_its_config(
    architecture, auto_class, task, source, tmp_path
):
    config = QATConfig(bits=3, overrides={"1": {"bits": 8}})
    model = getattr(transformers, auto_class).from_pretrained(
        source(architecture), quantization_config=config
    )
    model.save_pretrained(tmp_path)
    write_card(tmp_path, require_manifest(tmp_path))
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.pipeline_tag == task and {"int3", "int8"} <= set(card.data.tags)
    assert source(architecture) not in card.content

    loading, making = re.findall("```python\n(.*?)```", card.text, re.DOTALL)
    names = {}
    exec(re.sub('"<.*>"', lambda _: repr(str(tmp_path)), loading), names)
    torch.testing.assert_close(names["model"](tiny.tokens())[0], model(tiny.tokens())[0], atol=1e-5, rtol=0)
    assert eval(making, {"QATConfig": QATConfig}).to_dict() == config.to_dict()


def test_only_an_unedited_card_of_ours_may_be_replaced(tmp_path):
    file = tmp_path / "README.md"
    assert is_ours(file)
    write_card(tmp_path, None)
    ours = file.read_bytes()
    assert is_ours(file)
    for theirs in (b"", b"# Mine \xff", ours + b"More.", ours.replace(b"## Use", b"## Usage")):
        file.write_bytes(theirs)
        assert not is_ours(file)


def test_a_hub_source_is_known_by_its_id_or_its_place_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--org--cached/snapshots" / ("c" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "README.md").write_text("---\nlicense: [mit]\nbase_model: org/older\n---\n")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    (tmp_path / "README.md").write_text("---\nbase_model: org/cached\n---\n")
    for name in ("org/cached", snapshot, tmp_path):
        origin = find_origin(str(name))
        assert (origin.hub_id, origin.licence) == ("org/cached", {"license": "mit"})
    assert find_origin("outputs/moved-away").hub_id is None


@pytest.mark.parametrize("header", ["[not: a mapping", "- a list", "base_model: /models/x\nlicense: {a: 1}"])
def test_a_sources_broken_card_adds_nothing(header, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{header}\n---\n")
    origin = find_origin(str(tmp_path))
    assert (origin.hub_id, origin.licence) == (None, {})
