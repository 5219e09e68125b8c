"""The table of targets, and all that the rest of the package asks of them by name."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.integer import BIT_WIDTHS
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.experts import split_experts
from hf_qat.layers.plan import TargetDefaults
from hf_qat.log import silenced
from hf_qat.serialization.ancestor import Ancestor
from hf_qat.serialization.atomic import atomic_folder
from hf_qat.serialization.card import Outcome, RuntimeCard, export_card
from hf_qat.serialization.classes import saved_skeleton
from hf_qat.serialization.folder import CARD_NAME
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export, ExportTarget, Target, Unsupported
from hf_qat.targets.dequantized import Float
from hf_qat.targets.gguf.target import GGUF
from hf_qat.targets.gptq import GPTQ
from hf_qat.targets.libtorch.target import LibTorch
from hf_qat.targets.mlx.target import MLX
from hf_qat.targets.onnx.target import ONNX
from hf_qat.targets.vllm import VLLM

TARGETS: dict[str, Target] = {
    target.name: target for target in (VLLM(), GGUF(), MLX(), ONNX(), LibTorch(), GPTQ(), Float())
}
"""Every runtime, in the order in which cards and messages list them."""
TRAINING_TARGETS = tuple(name for name, target in TARGETS.items() if not target.is_export_only)
"""The names that `QATConfig(target=)` takes."""
EXPORTS = {name: target for name, target in TARGETS.items() if isinstance(target, ExportTarget)}
"""The targets that `hf-qat export` writes."""
EXPORT_NAMES = {name: target.output_name for name, target in EXPORTS.items() if not target.is_export_only}
"""The file or folder of each export that the recipe can write into its output folder."""


def defaults_for(names: Collection[str], model_type: str | None = None) -> TargetDefaults:
    """The defaults that suit all the named targets. Without a `model_type`, those of most architectures."""
    targets = [target for name, target in TARGETS.items() if name in names]  # whatever their order
    defaults = [target.defaults(model_type) for target in targets]
    lists = [each.group_sizes for each in defaults if each.group_sizes is not None]
    sizes = tuple(size for size in lists[0] if all(size in other for other in lists)) if lists else None
    bits = max((each.embedding_bits for each in defaults if each.embedding_bits), default=None)
    if any(each.has_float_head for each in defaults) or any(each.needs_float_embeddings for each in targets):
        bits = None
    is_signed = bool(targets) and not any(target.signed_scales_fault for target in targets)
    return TargetDefaults(sizes, bits, is_signed)


def bit_widths(names: Sequence[str], symmetric: bool) -> tuple[int, ...]:
    """The widths of the int grid that all the named targets have kernels for."""
    return tuple(
        bits for bits in BIT_WIDTHS if all(bits in TARGETS[name].bit_widths(symmetric) for name in names)
    )


def check_target(
    name: str, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None = None
) -> None:
    """Refuses a plan that the target cannot hold, before training. `model` may be on the meta device."""
    with _naming_other_targets(name, model, schemes, source):
        TARGETS[name].check(model, schemes, source)
        TARGETS[name].check_tools(model, source)


def require_compressed_tensors(names: Iterable[str], obstacle: str) -> None:
    """Refuses the targets that read the saved model itself, when `obstacle` rules out compressed-tensors."""
    for name in names:
        if name not in EXPORTS:
            raise QATError(
                f"{TARGETS[name].title} reads only the compressed-tensors layout, which cannot hold this "
                f"model because {obstacle}: drop target {name!r}, or change those settings."
            )


def working_targets(folder: Path) -> list[RuntimeCard]:
    """The card text of each target that can hold the model saved in `folder`."""
    source = Source.open(folder)
    manifest = source.require_manifest()
    try:
        model = saved_skeleton(source)
        split_experts(model)
    except Exception:  # a model may have code of its own, and no save may fail for its card's sake
        return [
            each.card for name, each in TARGETS.items() if name in (manifest.settings.get("target") or ())
        ]
    candidates = TARGETS if manifest.is_compressed_tensors else EXPORTS
    return [each.card for each in candidates.values() if _holds(each, model, manifest.schemes, source)]


def export(
    model: str | os.PathLike[str] | Source,
    target: str,
    output: str | os.PathLike[str],
    run: Outcome | None = None,
) -> None:
    """Writes a saved model or a checkpoint, from a folder or the Hub, in the format of `target`.

    The card of the export gives the results of the `run` that made the model.
    """
    source = Source.open(model)
    if target not in TARGETS:
        raise QATError(f"The target {target!r} is unknown: use {_one_of(map(repr, EXPORTS))}.")
    manifest, runtime = source.require_manifest(), TARGETS[target]
    if not isinstance(runtime, ExportTarget):
        raise QATError(
            f"{runtime.title} reads a saved model as it is: run `{runtime.serve_command} {source.name}`."
            if manifest.is_compressed_tensors
            else f"{runtime.title} cannot read the layout of {source.name}: train with --target {target}, "
            "which names the settings to change."
        )
    skeleton = saved_skeleton(source)
    if manifest.schemes.keys() - dict(skeleton.named_modules()).keys():  # quantized experts are apart
        split_experts(skeleton)
    with _naming_other_targets(target, skeleton, manifest.schemes, source):
        runtime.check(skeleton, manifest.schemes, None)  # writing finds out the rest, from the source
        runtime.check_tools(skeleton, source)
        saved = SavedModel(source, manifest)
        card = partial(export_card, saved.folder, manifest, source.ancestor, runtime.card, run=run)
        runtime.write(saved, Path(output), card)


def describe_exports(folder: Path, ancestor: Ancestor | None, run: Outcome) -> None:
    """Adds a run's results to the cards of the export folders in its output, unless the user edited them."""
    for name in run.exports:
        if (place := folder / EXPORT_NAMES[name]).is_dir():
            manifest = Source.open(folder).require_manifest()
            card = export_card(folder, manifest, ancestor, TARGETS[name].card, place.name, run)
            with atomic_folder(place) as draft:
                (draft / CARD_NAME).write_bytes(card.encode())


def open_export(
    name: str,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
) -> Export | None:
    """Opens an export without reading its weights. None for a model that transformers opens by itself."""
    place = {"revision": revision, "subfolder": subfolder}
    code = {"trust_remote_code": trust_remote_code, "attn_implementation": attn_implementation}
    return next(filter(None, (each.open(name, **place, **code) for each in EXPORTS.values())), None)


def _holds(
    target: Target, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None
) -> bool:
    try:
        with silenced():
            target.check(model, schemes, source)
    except (QATError, AttributeError):  # the class may lack a layer that its user added
        return False
    return True


@contextmanager
def _naming_other_targets(
    refusing: str, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None
) -> Iterator[None]:
    """Completes the message of an `Unsupported` with the exports that do hold the model."""
    try:
        yield
    except Unsupported as cause:
        others = [
            repr(name) + " (an export only: train for it with no target)" * target.is_export_only
            for name, target in EXPORTS.items()
            if name != refusing and _holds(target, model, schemes, source)
        ]
        fix = f"use target {_one_of(others)}" if others else f"drop target {refusing!r}"
        if cause.setting:
            fix = f"train with {cause.setting}, or {fix}"
        raise QATError(f"{cause}: {fix}.") from None


def _one_of(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
