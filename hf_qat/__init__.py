"""Quantization-aware training for Hugging Face models. The import registers it with transformers."""

import hf_qat.loading.quantizer  # noqa: F401
from hf_qat.calibration.calibrate import calibrate
from hf_qat.loading.config import QATConfig
from hf_qat.loading.load import load_packed
from hf_qat.training.plugin import QuantizerPlugin
from hf_qat.training.trainer import QATTrainer

__all__ = ["QATConfig", "QATTrainer", "QuantizerPlugin", "calibrate", "load_packed"]
