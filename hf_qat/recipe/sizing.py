"""`--max_size`, until the recipe calls `hf_qat.calibration.mixed_precision` itself."""

from hf_qat.calibration import mixed_precision
from hf_qat.calibration.mixed_precision import parse_size
from hf_qat.loading.config import QATConfig
from hf_qat.recipe.source import LanguageModel

__all__ = ["SizeLimit", "parse_size"]


class SizeLimit(mixed_precision.SizeLimit):
    def __init__(self, text: str, source: LanguageModel, request: QATConfig) -> None:
        super().__init__(text, source.skeleton, source.dtype, request)
