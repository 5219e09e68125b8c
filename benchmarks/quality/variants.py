"""Our recipe with one thing changed."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from unittest.mock import patch

from benchmarks.quality.cases import ABLATIONS, RUINOUS_RATE
from hf_qat.calibration.block import Step
from hf_qat.calibration.calibrate import default_steps
from hf_qat.calibration.layerwise import gptq
from hf_qat.training import rates


def calibration_steps(variant: str) -> list[Step] | None:
    """The steps at 4 bits with one method left out or added. None for a variant that keeps the default."""
    scale_channels, tensor_scales, _ = default_steps()
    ablations: list[list[Step]] = [
        [tensor_scales, gptq],
        [scale_channels, tensor_scales, partial(gptq, input_error_correction=False)],
        [scale_channels, tensor_scales, partial(gptq, output_feedback=False)],
        default_steps(reconstruction_passes=1),
    ]
    return dict(zip(ABLATIONS, ablations, strict=True)).get(variant)


def changed(variant: str) -> AbstractContextManager[object]:
    """Inside, training has the variant's learning rates."""
    faster = {bits: 100 * rate for bits, rate in rates.CODE_RATES.items()}
    return patch.dict(rates.CODE_RATES, faster) if variant == RUINOUS_RATE else nullcontext()
