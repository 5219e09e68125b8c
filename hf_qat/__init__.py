"""Quantization-aware training for Hugging Face models. The import registers it with transformers."""

from transformers.utils.versions import require_version as _require_version

from hf_qat.log import silenced as _silenced

# pip only warns when another package moves transformers out of our range.
_TRANSFORMERS = "transformers>=5.24,<6"
_require_version(_TRANSFORMERS, f'hf_qat needs it: run pip install "{_TRANSFORMERS}".')

# Transformers imports torchao if it is installed, which then warns of kernels that nobody has asked for.
with _silenced("torchao", "torch.utils._pytree"):
    import hf_qat.integrations.transformers.quantizer  # noqa: F401
    from hf_qat.calibration.calibrate import calibrate
    from hf_qat.integrations.peft.wrapping import watch_for_peft as _watch_for_peft
    from hf_qat.integrations.transformers.config import QATConfig
    from hf_qat.integrations.transformers.load import load_packed
    from hf_qat.integrations.transformers.trainer import watch_for_trainers as _watch_for_trainers
    from hf_qat.training.plugin import DefaultCalibration as _DefaultCalibration
    from hf_qat.training.plugin import QuantizerPlugin
    from hf_qat.training.trainer import QATTrainer

_watch_for_peft()
_watch_for_trainers(_DefaultCalibration)

__all__ = ["QATConfig", "QATTrainer", "QuantizerPlugin", "calibrate", "load_packed"]
