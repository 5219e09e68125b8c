"""Our recipe with one thing changed."""

from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

from benchmarks.quality.cases import ABLATIONS, RUINOUS_RATE
from hf_qat.training import rates


def changed(variant: str) -> AbstractContextManager[object]:
    """The stages have no switches, since users should never turn them off, so they are patched out."""
    no_folding, no_aiming, no_passing, no_reconstruction = ABLATIONS
    faster = {bits: 100 * rate for bits, rate in rates.CODE_RATES.items()}
    patches: dict[str, AbstractContextManager[object]] = {
        no_folding: patch("hf_qat.calibration.calibrate.fold_block"),
        no_aiming: patch("hf_qat.calibration.aiming._RIDGE", 1e9),
        no_passing: patch("hf_qat.calibration.rounding._BANDS", 1),
        no_reconstruction: patch("hf_qat.calibration.calibrate.reconstruct"),
        RUINOUS_RATE: patch.dict(rates.CODE_RATES, faster),
    }
    return patches.get(variant, nullcontext())
