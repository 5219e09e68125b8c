import re
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from hf_qat import QATConfig
from hf_qat.serialization.card import added_tags
from hf_qat.serialization.source import Source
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
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.pipeline_tag == task and {"int3", "int8"} <= set(card.data.tags)
    assert source(architecture) not in card.content

    loading, making = re.findall("```python\n(.*?)```", card.text, re.DOTALL)
    names = {}
    exec(re.sub('"<.*>"', lambda _: repr(str(tmp_path)), loading), names)
    torch.testing.assert_close(names["model"](tiny.tokens())[0], model(tiny.tokens())[0], atol=1e-5, rtol=0)
    assert eval(making, {"QATConfig": QATConfig}).to_dict() == config.to_dict()


def test_a_card_names_each_grid_and_a_later_push_takes_over_none_of_them(prepare, tmp_path):
    prepare(grid="iq4_nl", overrides={"o_proj": {"bits": 8}}).save_pretrained(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert " in IQ4_NL and INT8\n" in card.text and card.data.tags[-2:] == ["iq4_nl", "int8"]
    assert added_tags(tmp_path / "README.md") == ["hf_qat", "quantization-aware-training"]


@pytest.mark.parametrize("header", ["[not: a mapping", "- a list", "base_model: /models/x\nlicense: {a: 1}"])
def test_a_sources_broken_card_adds_nothing(header, source, tmp_path):
    shutil.copytree(source(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "README.md").write_text(f"---\n{header}\n---\n")
    ancestor = Source.open(tmp_path).ancestor
    assert (ancestor.hub_id, ancestor.licence) == (None, {})
