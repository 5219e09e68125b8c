"""Checks a plan against a target before training, and exports a saved model after it."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.export.gguf.file import check_gguf, export_gguf
from hf_qat.export.gptq import check_gptq, export_gptq
from hf_qat.export.plain import export_float
from hf_qat.export.saved import SavedModel, require_exportable, skeleton_of
from hf_qat.export.vllm import check_vllm
from hf_qat.formats.card import Outcome
from hf_qat.formats.source import Source
from hf_qat.grid.scheme import Scheme
from hf_qat.layers.experts import split_experts
from hf_qat.log import silenced

EXPORTS = {"gguf": export_gguf, "gptq": export_gptq, "float": export_float}
EXPORT_NAMES = {"gguf": "model.gguf", "gptq": "gptq"}
"""Of the recipe's exports, in its output folder."""


def check_target(
    target: str, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None = None
) -> None:
    """Refuses what the target cannot hold, and warns of what it runs badly. `model` may be on `meta`."""
    checks: dict[str, Callable[..., None]] = {
        "vllm": check_vllm,
        "gguf": partial(check_gguf, source=source),
        "gptq": check_gptq,
    }
    if target not in checks:
        raise QATError(f"target={target!r} is unknown: use 'vllm', 'gguf' or 'gptq'.")
    if target in EXPORTS:
        require_exportable(model, schemes)
    checks[target](model, schemes)


def working_targets(folder: Path) -> list[str]:
    """Those that can hold the model saved in `folder`, for its card."""
    source = Source.open(folder)
    manifest = source.require_manifest()
    try:
        model = skeleton_of(source)
        split_experts(model)
    except Exception:  # a model may have code of its own, and no save may fail for its card's sake
        return list(manifest.settings.get("target") or ())
    targets = []
    for target in ["vllm"] * manifest.is_stock + list(EXPORTS):
        with suppress(QATError, AttributeError), silenced():  # the class may lack a layer that its user added
            if target == "float":
                require_exportable(model, manifest.schemes)
            else:
                check_target(target, model, manifest.schemes, source)
            targets.append(target)
    return targets


def export(
    name: str | os.PathLike[str] | Source,
    target: str,
    output: str | os.PathLike[str],
    run: Outcome | None = None,
) -> None:
    """Writes a saved model or checkpoint, from a folder or the Hub, as one GGUF file or as a folder.

    The card of the export gives the results of the `run` that made the model.
    """
    source = Source.open(name)
    if target == "vllm" and not source.require_manifest().is_stock:
        raise QATError(
            f"vLLM cannot read the layout of {source.name}: train with --target vllm, which names the "
            "settings to change."
        )
    if target == "vllm":
        raise QATError(f"vLLM reads a saved model as it is: run `vllm serve {source.name}`.")
    if target not in EXPORTS:
        raise QATError(f"The target {target!r} is unknown: use 'gguf', 'gptq' or 'float'.")
    EXPORTS[target](SavedModel(source, source.require_manifest(), run), Path(output))
