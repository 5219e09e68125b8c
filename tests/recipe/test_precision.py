"""The recipe computes in 16 bits only where the model bears it."""

import json

import pytest
import torch

from hf_qat import load_packed
from hf_qat.cli import main
from hf_qat.recipe import Job, parse_settings, precision
from hf_qat.training.arguments import compute_dtype
from tests import tiny


@pytest.fixture(autouse=True)
def native_bf16(monkeypatch):
    monkeypatch.setattr("hf_qat.recipe.arguments.fastest_dtype", lambda _: torch.bfloat16)


def save_model(folder, key_offset):
    """Softmax cancels an offset that all keys share, unless rounding has left nothing else of them."""
    model = tiny.build("gpt2", initializer_range=0.2)
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.c_attn.bias.chunk(3)[1].add_(key_offset)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


def flags(folder, *more, output="out"):
    places = f"--model_name_or_path={folder / 'float'}", f"--output_dir={folder / output}"
    return [*places, "--max_length=32", "--train_tokens=256", "--num_train_epochs=0", "--use_cpu", *more]


@pytest.mark.parametrize(
    ("key_offset", "given", "dtype"),
    [(0, [], torch.bfloat16), (500, [], torch.float32), (500, ["--bf16=true"], torch.bfloat16)],
)
def test_the_dtype_suits_the_model_unless_one_is_given(key_offset, given, dtype, tmp_path):
    save_model(tmp_path / "float", key_offset)
    assert compute_dtype(Job(parse_settings(flags(tmp_path, *given))).arguments) == dtype


def test_a_model_that_bf16_harms_ends_closer_and_its_record_says_fp32(tmp_path):
    original = save_model(tmp_path / "float", key_offset=500)
    main(["train", *flags(tmp_path, "--train_tokens=2048", output="default")])
    main(["train", *flags(tmp_path, "--train_tokens=2048", "--bf16=true", output="forced")])
    default, forced = (load_packed(tmp_path / name, dtype=torch.float32) for name in ("default", "forced"))
    assert tiny.kl(original, default) < 0.9 * tiny.kl(original, forced)
    assert json.loads((tmp_path / "default/run.json").read_text())["settings"]["bf16"] is False


@pytest.mark.parametrize(("first_limit", "dtype"), [(0.0, torch.float32), (torch.inf, torch.bfloat16)])
def test_a_run_that_has_begun_keeps_its_dtype(first_limit, dtype, tmp_path, monkeypatch):
    save_model(tmp_path / "float", key_offset=0)
    monkeypatch.setattr(precision, "_LARGEST_KL", first_limit)
    with Job(parse_settings(flags(tmp_path))) as job:
        job.prepare_data()
    monkeypatch.setattr(precision, "_LARGEST_KL", 0.0 if first_limit else torch.inf)
    assert compute_dtype(Job(parse_settings(flags(tmp_path))).arguments) == dtype


def test_the_data_command_writes_the_text_that_the_run_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_QAT_CACHE", str(tmp_path / "cache"))
    save_model(tmp_path / "float", key_offset=500)
    main(["data", *flags(tmp_path)])
    written = set((tmp_path / "cache").rglob("*"))
    with Job(parse_settings(flags(tmp_path))) as job:
        job.prepare_data()
    assert written and set((tmp_path / "cache").rglob("*")) == written
