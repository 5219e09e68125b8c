"""The MLX target: its defaults, its check, its card, and the writing and opening of its folder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import mode
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from hf_qat.errors import QATError
from hf_qat.grids.fp4 import NVFP4Grid
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import FP4_GRIDS, Scheme
from hf_qat.layers.plan import TargetDefaults
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export, ExportTarget, Unsupported, require_kernels
from hf_qat.targets.mlx.families import config_fields, is_stack, module_names, require_family
from hf_qat.targets.mlx.tensors import GROUP_SIZES, module_writers, read_tensors
from hf_qat.targets.model_folder import float_config, open_folder, warn_of_unused, write_folder

_RUN_MACRO = """
{% macro mlx_lm(folder, first=none) %}
{% set prompt = parts.question if chats else "Once upon a time" %}
```sh
{% if first %}
{{ first }}
{% endif %}
mlx_lm.generate --model {{ folder }} --max-tokens {{ reply_tokens }} --prompt "{{ prompt }}"
```
{% endmacro %}
"""
_SECTION = """
{% if is_exported %}
mlx-lm reads the folder `mlx`, which is among the files:

{{ mlx_lm("./mlx") }}
{% else %}
mlx-lm reads an MLX export:

{{ mlx_lm("./mlx", parts.export("mlx", "mlx")) }}
{% endif %}
"""
_SUMMARY = """
This folder is its export for mlx-lm, with exactly its codes and scales.
"""
_USAGE = """
Install the `mlx-lm` package and, on Linux, `mlx[cpu]`. Then, in this folder:

{{ mlx_lm(".") }}
"""


class MLX(ExportTarget):
    """The folders of mlx-lm, the runtime of Apple silicon. Writing one needs no MLX."""

    name = output_name = "mlx"
    title = "MLX"
    grids = (IntegerGrid.name, *FP4_GRIDS)
    card = RuntimeCard(name, _RUN_MACRO + _SECTION, "for MLX", _SUMMARY, _RUN_MACRO + _USAGE, [name], name)
    holds_experts = fuses_experts = True

    def defaults(self, model_type: str | None) -> TargetDefaults:
        # MLX stores two numbers for a group, so groups of 32 would take a whole bit for each weight.
        return TargetDefaults((64, 32), embedding_bits=4)

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        require_family(model)
        super().check(model, schemes, source)
        require_kernels(self, model, schemes, GROUP_SIZES, zeros=False)
        stacks: dict[str, Scheme | None] = {}
        for ours, theirs in module_names(model).items():
            scheme = schemes.get(ours)
            if is_stack(theirs) and (scheme is None or stacks.setdefault(theirs, scheme) != scheme):
                raise QATError(
                    f"MLX stacks a block's experts, so {ours} must be quantized as the others are: treat "
                    "them alike in overrides, and keep them out of modules_to_not_convert."
                )
            if scheme and isinstance(scheme.grid, NVFP4Grid) and not is_stack(theirs):
                cause = f"MLX has NVFP4's tensor scale only in experts, and {ours} is none"
                raise Unsupported(cause, "grid='mxfp4' or grid='int'")
        if any(parameter.ndim > 2 for parameter in model.parameters()):
            raise Unsupported("The MLX export holds experts only if they are quantized")

    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        tensors = module_writers(model)
        layers = {each.module: each.settings for each in tensors if each.settings}
        usual = dict(mode(tuple(each.items())[:3] for each in layers.values()))
        quantization = usual | {name: each for name, each in layers.items() if each != usual}
        config = float_config(model, model.manifest.dtype) | config_fields(model.skeleton)
        warn_of_unused(self, model)
        write_folder(
            model, self.name, output, card, tensors, {CONFIG_NAME: config | {"quantization": quantization}}
        )

    def open(self, name: str, **options: Any) -> Export | None:
        return open_folder(
            name, options, self, lambda source: "quantization" in source.config(), read_tensors
        )
