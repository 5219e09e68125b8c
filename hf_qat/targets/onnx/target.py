"""The ONNX target: its defaults, its check, its card, and the writing and opening of its folder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.plan import TargetDefaults
from hf_qat.log import logger
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export, ExportTarget, Unsupported, require_kernels
from hf_qat.targets.decoders import (
    CAUSAL,
    STATIC_ROPES,
    SWIGLU,
    TANH_GELU,
    Decoder,
    head_size,
    require_decoder,
    ropes_of,
)
from hf_qat.targets.model_folder import float_config, open_folder, warn_of_unused, write_folder
from hf_qat.targets.onnx import genai
from hf_qat.targets.onnx.tensors import BLOCK_SIZES, OperandWriter, read_tensors

_ROPES = (*STATIC_ROPES, "dynamic", "longrope")  # within the context that the export declares
_LLAMA, _GEMMA = Decoder(SWIGLU, _ROPES), Decoder({"hidden_activation": TANH_GELU, **CAUSAL}, _ROPES)
DECODERS = {
    **dict.fromkeys(
        [f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3")], _LLAMA
    ),
    "GemmaForCausalLM": Decoder({"hidden_act": TANH_GELU, **CAUSAL}, _ROPES),
    "Gemma2ForCausalLM": _GEMMA,
    "Gemma3ForCausalLM": _GEMMA,
}
_HEAD_MULTIPLE = 16
_RUN_MACRO = """
{% macro genai(folder) %}
```python
import json

import onnxruntime_genai as og

model = og.Model("{{ folder }}")
tokenizer = og.Tokenizer(model)
{% if chats %}
prompt = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": "{{ parts.question }}"}]))
{% else %}
prompt = "Once upon a time"
tokenizer.update_options(add_special_tokens="true")
{% endif %}
ids = tokenizer.encode(prompt)
options = og.GeneratorParams(model)
options.set_search_options(max_length=len(ids) + {{ reply_tokens }})
generator = og.Generator(model, options)
generator.append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[len(ids) :]))
```
{% endmacro %}
"""
_SECTION = """
{% if is_exported %}
onnxruntime-genai reads the folder `onnx`, which is among the files and has a card of its own.
{% else %}
onnxruntime-genai reads an ONNX export, whose card shows how:

```sh
{{ parts.export("onnx", "onnx") }}
```
{% endif %}
"""
_SUMMARY = """
This folder is its export for onnxruntime-genai on CPUs, with exactly its codes and scales. The graph in
model.onnx reads them from model.onnx.safetensors, so keep the two together.
"""
_USAGE = """
Install the `onnxruntime-genai` package. Then, in this folder:

{{ genai(".") }}
"""


class ONNX(ExportTarget):
    """The folders of onnxruntime-genai, with the codes in `MatMulNBits`."""

    name = output_name = "onnx"
    title = "ONNX"
    grids = (IntegerGrid.name,)
    card = RuntimeCard(name, _SECTION, "as ONNX", _SUMMARY, _RUN_MACRO + _USAGE, [name], "onnxruntime-genai")

    def defaults(self, model_type: str | None) -> TargetDefaults:
        # Inputs are rounded in the weights' blocks, and small ones keep outliers from spreading.
        return TargetDefaults((32, 64, 128), embedding_bits=4)

    def bit_widths(self, symmetric: bool) -> tuple[int, ...]:
        return (2, 4, 8)

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        require_decoder(self.title, model, DECODERS)
        for rope in ropes_of(model.config).values():
            size = head_size(model.config)
            if size % _HEAD_MULTIPLE or int(size * (rope.get("partial_rotary_factor") or 1)) % _HEAD_MULTIPLE:
                raise Unsupported(
                    f"ONNX Runtime needs heads, and the part of them that RoPE turns, in multiples of "
                    f"{_HEAD_MULTIPLE}, and these have {size} channels"
                )
        super().check(model, schemes, source)
        require_kernels(self, model, schemes, BLOCK_SIZES, zeros=True)
        if (context := genai.context_length(model.config)) < model.config.max_position_embeddings:
            logger.warning(
                "The ONNX export has only LongRoPE's short factors, so it takes %d tokens.", context
            )

    def check_tools(self, model: PreTrainedModel, source: Source | None) -> None:
        genai.require_packages()
        if source is not None and source.folder is not None:
            genai.require_same_tokens(source, model.config)

    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        from hf_qat.targets.onnx.graph import write_graph  # it imports the optional package

        def finish(weights: Path) -> None:
            write_graph(model.skeleton, weights)
            genai.write_files(weights.parent, model.source, model.skeleton.config)

        tensors = [OperandWriter(model, entry) for entry in model.entries]
        configs = {CONFIG_NAME: float_config(model, model.manifest.dtype)}
        warn_of_unused(self, model)
        write_folder(model, self.name, output, card, tensors, configs, self.name, finish)

    def open(self, name: str, **options: Any) -> Export | None:
        def is_onnx(source: Source) -> bool:
            return source.has(genai.CONFIG_NAME) and source.has(genai.GRAPH_NAME)

        return open_folder(name, options | {"variant": self.name}, self, is_onnx, read_tensors)
