"""Refuses `quantization_config=` for a model whose config.json already has a quantization config."""

import sys
from typing import Any

from transformers.quantizers import AutoHfQuantizer

from hf_qat.errors import QATError
from hf_qat.serialization.manifest import MANIFEST_KEY, TRAINABLE_METHOD


class RefusesMerging:
    """A base of `QATConfig`. Transformers would ignore the user's settings, or fail without naming a fix."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This attribute is all that transformers reads of the user's config before it discards it."""
        caller = sys._getframe(1)
        if caller.f_code is AutoHfQuantizer.merge_quantization_configs.__code__:
            _require_same(self, caller.f_locals["quantization_config"])
        return type(self)


def _require_same(given: Any, stored: Any) -> None:
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    method = stored.get("quant_method")
    if method == TRAINABLE_METHOD and given.from_dict(stored).to_dict() == given.to_dict():
        return
    if method != TRAINABLE_METHOD and MANIFEST_KEY not in stored:
        raise QATError(
            f"The model is an export, or already quantized by another tool ({method}): use the model "
            "it was made from."
        )
    raise QATError(
        "quantization_config= cannot replace that of a model that hf_qat saved: pass config=config "
        "after `config = AutoConfig.from_pretrained(name); config.quantization_config = QATConfig(...)`."
    )
