import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig
from hf_qat.kernels import compiling


@pytest.fixture
def load_wide(source, monkeypatch):
    """Loads a model of one block that is wide enough for every grid, and spares it the compiler's time."""
    monkeypatch.setattr(compiling, "FUSING_DEVICES", set())
    folder = source("llama", torch.float32, num_hidden_layers=1, hidden_size=256, intermediate_size=256)

    def load(**settings):
        config = QATConfig(**settings) if settings else None
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)

    return load
