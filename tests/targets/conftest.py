import os
import shutil

import pytest

from hf_qat import QATConfig
from hf_qat.kernels import compiling
from tests import tiny
from tests.targets import models


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    """The models that are wide enough for K-quants would spend most of a test on compiling."""
    monkeypatch.setattr(compiling, "FUSING_DEVICES", set())


@pytest.fixture
def llama_cpp():
    """Its programs are on the PATH."""
    if shutil.which("llama-perplexity") is None:
        if os.environ.get("HF_QAT_REQUIRE_LLAMA_CPP"):
            pytest.fail("HF_QAT_REQUIRE_LLAMA_CPP is set, and llama.cpp is not on the PATH")
        pytest.skip("needs llama.cpp on the PATH: see docs/export.md")


@pytest.fixture
def save(tmp_path):
    """A tiny model that has moved as in training, and the folder that it is saved in."""

    def saved(architecture="llama", changes=None, tokenizer=None, name="saved", **settings):
        original, folder = tmp_path / "original", tmp_path / name
        models.build(architecture, **changes or {}).save_pretrained(original)
        (tokenizer or tiny.tokenizer()).save_pretrained(original)
        model = tiny.auto_class(architecture).from_pretrained(
            original, quantization_config=QATConfig(**settings)
        )
        tiny.disturb(model).save_pretrained(folder)
        return model, folder

    return saved
