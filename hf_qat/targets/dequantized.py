"""A plain float model. It is fp32, because 16 bits cannot hold every product of a scale and a code."""

from collections.abc import Callable
from pathlib import Path

import torch
from transformers.utils import CONFIG_NAME

from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.reader import SavedModel
from hf_qat.targets.base import ExportTarget
from hf_qat.targets.model_folder import TensorWriter, float_config, write_folder

_CARD = RuntimeCard(
    "float",
    section="""
Other tools take a plain model in fp32:

```sh
{{ parts.export("float", "float") }}
```
""",
    title="expanded to fp32",
    summary="""
This folder is its export as a plain model: each weight is the exact product of its code and its scale, in
fp32. It saves no memory, and saving it in 16 bits would round those products.
""",
    usage="{{ parts.python() }}",
    float_dtype="float32",
)


class Float(ExportTarget):
    """The dequantized model, for any tool that reads transformers' folders."""

    name = title = output_name = "float"
    grids = (IntegerGrid.name, *NAMED_GRIDS)
    card = _CARD
    is_export_only = True

    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        tensors = [
            TensorWriter(model, entry, torch.float32 if entry.dtype.is_floating_point else entry.dtype)
            for entry in model.entries + model.verbatim
        ]
        write_folder(model, self.name, output, card, tensors, {CONFIG_NAME: float_config(model, "float32")})
