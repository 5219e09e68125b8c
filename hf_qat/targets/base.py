"""What a runtime has to provide: `Target`, and `ExportTarget` if it needs a file format of its own."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.errors import QATError
from hf_qat.grids.grid import Grid
from hf_qat.grids.integer import BIT_WIDTHS, IntegerGrid
from hf_qat.grids.scheme import NAMED_GRIDS, Scheme
from hf_qat.integrations.private_names import attention_implementation
from hf_qat.layers.base import STOCK_TYPES, oriented
from hf_qat.layers.experts import expert_parts
from hf_qat.layers.plan import TargetDefaults
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.source import Source


class Unsupported(QATError):
    """A refusal whose fix is another target. Its message is the cause: the targets that work are added."""

    def __init__(self, cause: str, setting: str | None = None) -> None:
        super().__init__(cause)
        self.setting = setting
        """The setting to train with instead, if one lifts the refusal too."""


class Target:
    """A runtime to train for. Unless it is an `ExportTarget`, it reads the saved model itself."""

    name: str
    """The value of `target=` and `--target`."""
    title: str
    """The name of the runtime or its format in messages."""
    grids: tuple[str, ...]
    """The names of the grids that it holds exactly."""
    card: RuntimeCard
    """What model cards say of the runtime."""
    serve_command: str
    """The command that serves a saved model's folder. An `ExportTarget` has none."""
    signed_scales_fault: str | None = None
    """How the runtime misreads negative scales of the int grid. None if it reads them exactly."""
    is_export_only = False
    """Whether there is nothing to train for, so that `QATConfig(target=)` refuses it."""
    needs_float_embeddings = False
    """Whether the embeddings and the head must stay in float, even if another target would quantize them."""
    needs_one_scheme = False
    """Whether all layers must share a scheme, which rules out mixed precision."""
    fuses_experts = False
    """Whether all experts must share a scheme, so that mixed precision leaves them alone."""

    def defaults(self, model_type: str | None) -> TargetDefaults:
        """The settings that the runtime runs best, for those that the user leaves open."""
        return TargetDefaults()

    def bit_widths(self, symmetric: bool) -> tuple[int, ...]:
        """The widths of the int grid that the runtime has kernels for."""
        return BIT_WIDTHS

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        """Raises `QATError` for what the runtime cannot hold exactly, and warns of what it runs badly.

        It runs before any weight is read: `model` may be on the meta device, and has its experts split.
        A subclass adds its own rules to this one, which refuses the grids that are not in `grids`.
        """
        if refused := [name for name, scheme in schemes.items() if scheme.grid.name not in self.grids]:
            widths = {input_width(model, name) for name in refused}
            usable = [
                f"grid={name!r}"
                for name in self.grids
                if name not in NAMED_GRIDS or all(map(NAMED_GRIDS[name].fits, widths))
            ]
            cause = f"{self.title} cannot hold {refused[0]} as {schemes[refused[0]].grid}"
            raise Unsupported(cause, " or ".join(usable))
        for name, scheme in schemes.items() if self.signed_scales_fault else ():
            if isinstance(scheme.grid, IntegerGrid) and scheme.grid.signed_scales:
                cause = f"{name} has signed scales, and {self.signed_scales_fault}"
                raise Unsupported(cause, "signed_scales=False")

    def check_tools(self, model: PreTrainedModel, source: Source | None) -> None:
        """Raises `QATError` if this machine lacks what the export needs, and tries what only those tools can.

        Unlike `check`, it runs only for a target that the user has named.
        """


@dataclass(frozen=True)
class Export:
    """An export opened from its own files, as a float language model whose weights are not yet read."""

    name: str
    target: str
    skeleton: PreTrainedModel
    """The architecture, on the meta device."""
    tokenizer: PreTrainedTokenizerBase
    weight_bytes: int
    read_tensors: Callable[[], dict[str, Tensor]]

    def load(self) -> PreTrainedModel:
        """The model with its dequantized weights, in fp32 on the CPU."""
        model, report = type(self.skeleton).from_pretrained(
            None,
            config=copy.deepcopy(self.skeleton.config),
            state_dict=self.read_tensors(),
            dtype=torch.float32,
            attn_implementation=attention_implementation(self.skeleton.config),
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise QATError(f"{self.name} lacks the tensor {missing[0]}: export the model again.")
        model.generation_config = self.skeleton.generation_config
        return model


class ExportTarget(Target, ABC):
    """A runtime with a file format of its own, into which `hf-qat export` copies the codes and scales."""

    output_name: str
    """The file or folder that the recipe exports to, inside its output folder."""
    holds_experts = False
    """Whether the format has a place for quantized experts."""

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        """Refuses quantized activations, which no export holds, and experts unless it `holds_experts`."""
        modules, experts = dict(model.named_modules()), expert_parts(model)
        for name, scheme in schemes.items():
            if scheme.activations:
                raise QATError(
                    f"An export holds only weights, and {name} has activations={scheme.activations!r}: "
                    "train without activations, or serve the saved model with vLLM or load_packed."
                )
            if not isinstance(modules.get(name), STOCK_TYPES) or (
                modules[name] in experts and not self.holds_experts
            ):
                raise Unsupported(f"{self.title} cannot hold quantized experts, such as {name}")
        super().check(model, schemes, source)

    @abstractmethod
    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        """Writes a model that has passed `check`, and compares what it wrote before naming it `output`.

        `card` gives the text of the README, from the name of the file that holds the weights.
        """

    def open(self, name: str, **options: Any) -> Export | None:
        """Reads back what `write` wrote, for scoring. The `options` are those of `Source.open`.

        None if `name` is not in this format, or if `from_pretrained` opens it as it does a float model.
        """
        return None


def input_width(model: PreTrainedModel, name: str) -> int:
    """The number of inputs of the named layer, along which its groups run."""
    layer = model.get_submodule(name)
    return oriented(layer, layer.weight).shape[1]


def require_kernels(
    target: Target, model: PreTrainedModel, schemes: Mapping[str, Scheme], groups: Sequence[int], zeros: bool
) -> None:
    """Refuses integer layers that the target has no kernel for. It takes `groups`, and perhaps `zeros`."""
    for name, scheme in schemes.items():
        if not isinstance(grid := scheme.grid, IntegerGrid):
            continue
        cause, width = f"{target.title} cannot hold {name} as {grid}", input_width(model, name)
        if width % min(groups):
            raise Unsupported(
                f"{target.title} needs inputs in multiples of {min(groups)}, and {name} has {width}"
            )
        if not (grid.symmetric or zeros):
            raise Unsupported(f"{cause}, because its offsets would round", "symmetric=True")
        if grid.bits not in (widths := target.bit_widths(grid.symmetric)):
            is_table = isinstance(model.get_submodule(name), nn.Embedding) or name == "lm_head"
            nearest = min(reversed(widths), key=lambda bits: abs(bits - grid.bits))
            raise Unsupported(cause, f"{'embedding_' * is_table}bits={nearest}")
        if not kernel_group(grid, width, groups):
            raise Unsupported(cause, f"group_size={min(groups)}")


def kernel_group(grid: Grid, width: int, groups: Sequence[int]) -> int:
    """The largest of a kernel's `groups` that divides ours, whose scales then repeat. 0 if none does."""
    return max((size for size in groups if width // grid.groups(width) % size == 0), default=0)


def require_same(name: str, found: Tensor, expected: Tensor) -> None:
    """Fails an export whose tensor, `found` on reading it back, is not exactly the model's."""
    if torch.equal(found, expected):
        return
    if expected.isnan().any():
        raise QATError(f"{name} holds NaN, so the export is dropped: export a sound model.")
    raise misread(name)


def misread(name: str) -> QATError:
    """The error for a tensor or a metadata key that did not read back as it was written."""
    return QATError(
        f"{name} read back differently from the model's, so the export is dropped: "
        "check the disk and export again, and report a bug if it recurs."
    )
