"""The Python that the docs show runs as it is written, on tiny models."""

import ast
import inspect
import re

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, Trainer

import hf_qat
from hf_qat import QATConfig
from tests import tiny
from tests.compatibility import pages

NOT_RUN = ("needs gptqmodel", "DistributedConfig(")
"""Marks of snippets that need another environment, or the several processes that tests/distributed starts."""


def snippets(page):
    return [block for block in pages.blocks(page, "python") if not any(mark in block for mark in NOT_RUN)]


def load_for_qat(name, **settings):
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=QATConfig(**settings))


@pytest.fixture
def run_page(source, tmp_path, monkeypatch):
    """Runs a page's snippets in order, with what they take for granted, and returns their variables."""
    monkeypatch.chdir(tmp_path)
    name = source(num_hidden_layers=1, max_position_embeddings=1024)
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora).save_pretrained("adapter")
    load_for_qat(name, bits=8).save_pretrained("int8-model")
    given = {
        **{
            each: getattr(transformers, each)
            for each in ("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer")
        },
        **{each: getattr(peft, each) for each in ("AutoPeftModelForCausalLM", "PeftModel")},
        **{each: getattr(hf_qat, each) for each in hf_qat.__all__},
        **{"name": name, "base": name, "adapter": "adapter", "text": " ".join(tiny.sentences(4))},
        **{"model": load_for_qat(name), "tokenizer": tiny.tokenizer()},
        **{"args": tiny.arguments("run"), "data": tiny.dataset(), "batches": tiny.batches(4)},
    }

    def run(page):
        exec(compile("\n".join(snippets(page)), page, "exec"), given)
        return given

    return run


def the_saved_model_is_the_trained_one(names):
    for loaded in ("expanded", "packed"):
        torch.testing.assert_close(tiny.logits(names[loaded]), tiny.logits(names["model"]), atol=1e-5, rtol=0)


def the_int8_model_is_now_int4(names):
    names["model"].save_pretrained("int4-model")
    saved = transformers.AutoConfig.from_pretrained("int4-model").quantization_config
    assert [group["weights"]["num_bits"] for group in saved["config_groups"].values()] == [4]


def the_adapter_is_applied_and_merged(names):
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    merged, base = map(AutoModelForCausalLM.from_pretrained, ("merged", names["base"]))
    torch.testing.assert_close(tiny.logits(merged), tiny.logits(adapted), atol=1e-4, rtol=0)
    assert tiny.kl(adapted, names["model"]) < 0.5 * tiny.kl(base, names["model"])


def the_metric_follows_the_trainers_loss(names):
    arguments = tiny.arguments("run", batch_eval_metrics=True)
    trainer = Trainer(names["model"], arguments, compute_metrics=names["compute_metrics"])
    found = trainer.evaluate(names["data"])
    assert found["eval_perplexity"] == pytest.approx(torch.e ** found["eval_loss"], 1e-4)


def the_model_is_calibrated(names):
    reference = AutoModelForCausalLM.from_pretrained(names["name"])
    assert tiny.kl(reference, names["model"]) < 0.9 * tiny.kl(reference, load_for_qat(names["name"]))


OUTCOMES = {
    "README.md": the_saved_model_is_the_trained_one,
    "python.md": the_int8_model_is_now_int4,
    "ecosystem.md": the_adapter_is_applied_and_merged,
    "reports.md": the_metric_follows_the_trainers_loss,
    "method.md": the_model_is_calibrated,
}
"""What must hold after the snippets of each page that has any."""


@pytest.mark.parametrize("page", [page for page in pages.USER_PAGES if snippets(page)])
def test_the_snippets_of_a_page_do_what_it_says(page, run_page):
    OUTCOMES[page](run_page(page))


@pytest.mark.parametrize("name", hf_qat.__all__)
def test_each_exported_name_takes_the_parameters_and_defaults_that_the_docs_give(name):
    page, actual = pages.text("python.md"), inspect.signature(getattr(hf_qat, name)).parameters
    if name in ("QATConfig", "QuantizerPlugin"):
        documented = pages.parameters("python.md", name)
    else:
        call = re.search(rf"`{name}\((.*?)\)`", page)[1]
        documented = dict(re.findall(r"(\w+)=([^,]+)", call))
    assert documented or name == "load_packed"
    for parameter, shown in documented.items():
        default = actual[parameter].default
        if not shown.startswith("[") and shown != "{}":  # a link to prose, or an empty collection for None
            assert ast.literal_eval(shown.replace(",", "_")) == default, parameter
