"""The scripts in examples/, on tiny models."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from hf_qat import load_packed
from tests import tiny

pytest.importorskip("trl"), pytest.importorskip("peft")

ROWS = {
    "sft": lambda text: {"text": text},
    "lora": lambda text: {"text": text},
    "dpo": lambda text: {"prompt": "Say: ", "chosen": text, "rejected": text[::-1]},
    "classifier": lambda text: {"text": text, "label": int("cat" in text)},
}


@pytest.mark.parametrize("name", ROWS)
def test_an_example_saves_the_model_that_it_trained(name, tmp_path, monkeypatch):
    model, data, out = tmp_path / "model", tmp_path / "rows.jsonl", tmp_path / "out"
    tiny.build("bert" if name == "classifier" else "llama", num_hidden_layers=1).save_pretrained(model)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(model)
    data.write_text("".join(json.dumps(ROWS[name](text)) + "\n" for text in tiny.sentences(8)))
    flags = {"model": model, "data": data, "output_dir": out, "max_steps": 2, "use_cpu": True, "bf16": False}
    monkeypatch.setattr(sys, "argv", [name, *(f"--{flag}={value}" for flag, value in flags.items())])
    trained = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["model"]
    tiny.assert_same(list(tiny.weights(load_packed(out)).values()), list(tiny.weights(trained).values()))
