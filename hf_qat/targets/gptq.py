"""The layout of GPTQ checkpoints: `qweight`, `qzeros`, `scales` and `g_idx` for each layer of the blocks."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import CONFIG_NAME

from hf_qat.errors import QATError
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.packing import pack, packed_width, unpack
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.base import CONVOLUTIONS
from hf_qat.layers.roles import OTHER_MODALITY, float_roles
from hf_qat.layers.summary import fold_names
from hf_qat.log import logger
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.names import KeyMap
from hf_qat.serialization.reader import Entry, SavedModel
from hf_qat.serialization.source import Source
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.targets.base import Export, ExportTarget, Unsupported, require_same
from hf_qat.targets.model_folder import TensorWriter, float_config, open_folder, write_folder
from hf_qat.targets.tensor_file import Spec

_LEAVES = ("qweight", "qzeros", "scales", "g_idx")
_VLLM_MACRO = """
{% macro vllm(folder) %}
{% set grids = manifest.schemes.values() | map(attribute="grid") | list %}
{% set readable = grids | selectattr("symmetric") | selectattr("bits", "in", (4, 8)) | list %}
{% if generates and readable == grids %}
vLLM takes it too, if it knows the architecture. In this folder:

```sh
vllm serve {{ folder }}{{ " --trust-remote-code" if ancestor.has_own_code }}
```
{% endif %}
{% endmacro %}
"""
_CARD_SECTION = """
{% if is_exported %}
The folder `gptq` is a GPTQ export, with a card of its own. With the `gptqmodel` and `optimum` packages,
`{{ model_class }}.from_pretrained(name, subfolder="gptq")` loads it.
{{ vllm("gptq") }}
{% else %}
GPTQ readers take a GPTQ export:

```sh
{{ parts.export("gptq", "gptq") }}
```
{% endif %}
"""
_CARD_SUMMARY = """
This folder is its export in the layout of GPTQ checkpoints, with exactly its codes and scales.
Only the blocks are packed: any other quantized layer is held as its exact values in fp32.
"""
_CARD_USAGE = """
{{ parts.python() }}
Loading needs the `gptqmodel` and `optimum` packages.
{{ vllm(".") }}
"""


class GPTQ(ExportTarget):
    """The checkpoint format of the GPTQ paper's code, which GPTQModel, AutoRound and vLLM read."""

    name = output_name = "gptq"
    title = "GPTQ"
    grids = (IntegerGrid.name,)
    card = RuntimeCard(
        name, _VLLM_MACRO + _CARD_SECTION, "as GPTQ", _CARD_SUMMARY, _VLLM_MACRO + _CARD_USAGE, tags=[name]
    )
    signed_scales_fault = "vLLM, which reads GPTQ, takes them for unsigned when it is set to INT8 inputs"
    needs_one_scheme = True

    def bit_widths(self, symmetric: bool) -> tuple[int, ...]:
        return (2, 3, 4, 8)

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        super().check(model, schemes, source)
        _require_uniform_blocks(model, schemes)
        layers = _block_layers(model)
        if (bits := schemes[first := next(iter(layers))].grid.bits) not in self.bit_widths(symmetric=True):
            raise Unsupported(f"GPTQ has no layout for the {bits} bits of {first}", "bits=4 or bits=8")
        if expanded := [name for name in schemes if name not in layers]:
            logger.warning(
                "GPTQ packs only the language model's blocks, so it holds %s as exact fp32 values, which "
                "saves no room.",
                fold_names(expanded),
            )

    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        layers = _block_layers(model.skeleton)
        grid = model.manifest.schemes[next(iter(layers))].grid
        assert isinstance(grid, IntegerGrid)
        settings = _settings(grid)
        if OTHER_MODALITY in float_roles(model.skeleton).values():  # or a reader may take the tower's blocks
            settings["block_name_to_quantize"] = re.split(r"\.\d+\.", next(iter(layers)))[0]
        tensors = [
            _PackedLayer(model, entry, grid)
            if entry.scheme and entry.module in layers
            else TensorWriter(model, entry, torch.float32 if entry.scheme else entry.dtype)
            for entry in model.entries + model.verbatim
        ]
        config = float_config(model, model.manifest.dtype) | {"quantization_config": settings}
        configs = {CONFIG_NAME: config, "quantize_config.json": settings}
        write_folder(model, self.name, output, card, tensors, configs)

    def open(self, name: str, **options: Any) -> Export | None:
        def is_gptq(source: Source) -> bool:
            return (source.config().get("quantization_config") or {}).get("quant_method") == "gptq"

        return open_folder(name, options, self, is_gptq, _dequantize_all)


class _PackedLayer(TensorWriter):
    """Writes a layer of the blocks as its four tensors, which are transposed from `[out, in]`."""

    def __init__(self, model: SavedModel, entry: Entry, grid: IntegerGrid) -> None:
        super().__init__(model, entry, torch.int32)
        self.grid, self.prefix = grid, entry.stored_module

    def specs(self) -> dict[str, Spec]:
        bits, (rows, width) = self.grid.bits, self.entry.shape
        return {
            f"{self.prefix}.qweight": (torch.int32, (packed_width(width, bits), rows)),
            f"{self.prefix}.qzeros": (torch.int32, (self.grid.groups(width), packed_width(rows, bits))),
            f"{self.prefix}.scales": (torch.float16, (self.grid.groups(width), rows)),
            f"{self.prefix}.g_idx": (torch.int32, (width,)),
        }

    def pieces(self) -> Iterator[tuple[str, Tensor]]:
        grid, weight = self.grid, self.model.quantized(self.entry.module)
        scale, zero, inputs = weight.params.scale, weight.params.zero_point, torch.arange(weight.width)
        zero = torch.zeros_like(scale) if zero is None else zero
        yield f"{self.prefix}.qweight", pack(weight.codes, grid.bits).T
        yield f"{self.prefix}.qzeros", pack(zero.T.to(torch.int8) - _zero_offset(grid), grid.bits)
        yield f"{self.prefix}.scales", scale.T.half()
        yield f"{self.prefix}.g_idx", inputs.int() // (weight.width // grid.groups(weight.width))

    def verify(self, written: WeightFiles) -> None:
        expected = self.model.quantized(self.entry.module).dequantize()
        require_same(self.entry.name, _decode(written, self.prefix, self.grid), expected)


def _require_uniform_blocks(model: PreTrainedModel, schemes: Mapping[str, Scheme]) -> None:
    """GPTQ's readers take one scheme from the config, and expect it of every linear layer in the blocks."""
    layers, roles = _block_layers(model), float_roles(model)
    has_others = any(p.ndim > 2 for name, p in model.named_parameters() if _is_in_block(name, roles))
    if not layers or has_others or any(isinstance(model.get_submodule(n), CONVOLUTIONS) for n in schemes):
        raise Unsupported(f"GPTQ holds only linear layers, and a {type(model).__name__} has others")
    first = next(iter(layers))
    for name, layer in layers.items():
        if name not in schemes:
            cause = f"GPTQ readers expect every layer of the blocks to be quantized, and {name} is in float"
            if name in roles:
                raise Unsupported(cause)
            raise QATError(f"{cause}: train without it in modules_to_not_convert.")
        if schemes[name] != schemes[first]:
            raise QATError(
                f"GPTQ has one scheme for all layers, and {name} ({schemes[name]}) differs from {first} "
                f"({schemes[first]}): train without overrides or --max_size, or with group_size=-1 if the "
                "widths differ."
            )
        bits, shape = schemes[name].grid.bits, list(layer.get_parameter("weight").shape)
        if any(size * bits % 32 for size in shape):
            raise Unsupported(
                f"GPTQ packs whole 32-bit words, which {name} of shape {shape} does not fill at {bits} bits"
            )


def _dequantize_all(stored: WeightFiles, source: Source, skeleton: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors of a GPTQ export as those of a float model."""
    settings, tensors = source.config()["quantization_config"], {}
    grid, names = IntegerGrid(settings["bits"], settings["group_size"], settings["sym"]), KeyMap(skeleton)
    for key in stored.specs:
        module, _, leaf = key.rpartition(".")
        if leaf not in _LEAVES:
            tensors[key] = stored.read(key)
        elif leaf == "qweight":
            weight = _decode(stored, module, grid)
            layer = skeleton.get_submodule(names.module(module) or "")
            tensors[f"{module}.weight"] = weight.T.contiguous() if isinstance(layer, Conv1D) else weight
    return tensors


def _is_in_block(name: str, roles: Mapping[str, str]) -> bool:
    """Whether a parameter is in the language model's blocks. Readers leave vision and audio towers alone."""
    is_in_tower = roles.get(name.rpartition(".")[0]) == OTHER_MODALITY
    return not is_in_tower and any(part.isdecimal() for part in name.split("."))


def _block_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    roles = float_roles(model)
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and _is_in_block(f"{name}.weight", roles)
    }


def _zero_offset(grid: IntegerGrid) -> int:
    """What is subtracted from the stored zero points: 1 in the original layout, and 0 in `gptq_v2`.

    Every reader takes the original, but it cannot express the lowest zero point of an asymmetric grid.
    """
    return 1 if grid.symmetric else 0


def _settings(grid: IntegerGrid) -> dict[str, Any]:
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq" if _zero_offset(grid) else "gptq_v2",
        "bits": grid.bits,
        "group_size": grid.group_size,
        "sym": grid.symmetric,
        "desc_act": False,
        "lm_head": False,
    }


def _decode(stored: WeightFiles, module: str, grid: IntegerGrid) -> Tensor:
    """The `[out, in]` weight, dequantized as GPTQ's readers do it."""
    qweight, qzeros, scales, g_idx = (stored.read(f"{module}.{leaf}") for leaf in _LEAVES)
    zeros = unpack(qzeros, grid.bits, scales.shape[1]).float() + _zero_offset(grid)
    codes = unpack(qweight.T, grid.bits, len(g_idx)).float()
    return codes.sub_(zeros[g_idx].T).mul_(scales[g_idx].T)
