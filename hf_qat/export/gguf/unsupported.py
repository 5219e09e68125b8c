"""Refusals that no setting lifts. Their only fix is another target, and which one depends on the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.export.gptq import FLOAT_EXPORT, gptq_obstacle
from hf_qat.grid.scheme import Scheme


class Unsupported(QATError):
    """Its message is the cause alone."""


@contextmanager
def naming_other_targets(model: PreTrainedModel, schemes: Mapping[str, Scheme]) -> Iterator[None]:
    try:
        yield
    except Unsupported as cause:
        others = FLOAT_EXPORT if gptq_obstacle(model, schemes) else f"'gptq' or {FLOAT_EXPORT}"
        raise QATError(f"{cause}: use target {others}.") from None
