"""A plain float model. It is fp32, because 16 bits cannot hold every product of a scale and a code."""

from pathlib import Path

import torch

from hf_qat.export.model_folder import check_float, model_folder, stock_pieces, write_config
from hf_qat.export.saved import SavedModel
from hf_qat.log import progress


def export_float(model: SavedModel, output: Path) -> None:
    entries = model.entries + model.verbatim
    specs = {
        entry.stored: (torch.float32 if entry.dtype.is_floating_point else entry.dtype, entry.stock_shape)
        for entry in entries
    }
    pieces = (
        (entry.stored, piece.to(specs[entry.stored][0]))
        for entry in entries
        for piece in stock_pieces(model, entry)
    )
    with model_folder(model, "float", output, specs, pieces) as draft:
        write_config(model, draft, "float32")
        for entry in progress(entries, "Checking", "tensor"):
            check_float(model, entry, draft)
