"""A flag's value that cannot work gets one line that names the flag, before any weight is read."""

import shlex
from dataclasses import fields

import pytest
from transformers import MptConfig, MptForCausalLM, TrainingArguments

from hf_qat.cli import main
from hf_qat.errors import QATError
from hf_qat.recipe import Job, budget, parse_settings
from hf_qat.recipe.settings import RecipeOptions
from tests import tiny

NUMERIC = [
    field.name
    for field in (*fields(RecipeOptions), *fields(TrainingArguments))
    if field.type in (int, float, int | None, float | None) and field.name != "local_rank"
]
HAVE_NO_CEILING = ("max_grad_norm", "max_kl", "max_perplexity", "torch_empty_cache_steps")


@pytest.fixture
def refusal(source, tmp_path):
    def of(flags):
        words = ["--model_name_or_path", source(), "--output_dir", str(tmp_path / "out"), *shlex.split(flags)]
        with pytest.raises(QATError) as raised:
            Job(parse_settings(words))
        assert "\n" not in str(raised.value) and not (tmp_path / "out").exists()
        return str(raised.value)

    return of


@pytest.mark.parametrize("name", NUMERIC)
def test_every_number_has_bounds(name, refusal):
    for value in ("nan", "-2", *(() if name in HAVE_NO_CEILING else ("inf", "1e39"))):
        assert f"--{name}" in refusal(f"--{name}={value}")


@pytest.mark.parametrize(
    "flags",
    [
        "--seed -1",
        "--seed 4294967296",
        "--max_minutes 1e300",
        "--adam_beta1 2",
        "--adam_beta2 1",
        "--adam_epsilon 0",
        "--dataloader_num_workers -1",
        "--max_steps 0",
        "--per_device_eval_batch_size 0",
        "--lr_scheduler_type cosine_with_min_lr",
        "--lr_scheduler_kwargs {x",
        "--optim_args x",
        "--accelerator_config missing.json",
        """--gradient_checkpointing_kwargs '{"x": 1}'""",
        "--dataloader_persistent_workers",
        "--torch_compile_backend x",
        "--save_strategy best",
        "--debug underflow_overflow",
    ],
)
def test_a_value_that_cannot_work_is_named(flags, refusal):
    assert flags.split()[0] in refusal(flags)


def test_more_minutes_than_the_disk_holds_text_for(refusal, monkeypatch):
    monkeypatch.setattr(budget, "_seconds_per_token", lambda *_: 1e-9)
    assert "--max_minutes 500000 would fill" in refusal("--max_minutes 500000")


def test_a_context_is_found_under_its_other_names(refusal, tmp_path):
    config = MptConfig(d_model=32, n_heads=2, n_layers=1, max_seq_len=48, vocab_size=tiny.VOCABULARY)
    for part in (MptForCausalLM(config), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "mpt")
    assert "at most 48" in refusal(f"--model_name_or_path '{tmp_path / 'mpt'}' --max_length 49")


def test_dropping_the_last_batch_spares_the_only_one(source, tmp_path):
    flags = ["--max_length=16", "--train_tokens=128", "--dataloader_drop_last"]
    main(["train", "--model_name_or_path", source(), "--output_dir", str(tmp_path), *flags])
    assert '"trained"' in (tmp_path / "run.json").read_text()
