"""The runtimes that a model can be trained for, and the defaults that each runs best."""

from collections.abc import Collection
from dataclasses import dataclass

from hf_qat.grid.scheme import BIT_WIDTHS

TARGETS = ("vllm", "gguf", "gptq")
GGUF_BLOCK = 32


@dataclass(frozen=True)
class TargetDefaults:
    """What the named targets choose for the settings that the user leaves open."""

    group_sizes: tuple[int, ...] | None = None
    """The candidates for `group_size="auto"`, best first. None leaves the usual ones."""
    embedding_bits: int | None = None


def group_sizes(targets: Collection[str], bits: int) -> tuple[int, ...] | None:
    """The candidates for group_size="auto", best first. None leaves the usual ones."""
    # GGUF stores a scale for every block at any number of bits, so a wider group would save nothing.
    return (GGUF_BLOCK,) if "gguf" in targets else None


def bit_widths(targets: Collection[str], symmetric: bool) -> tuple[int, ...]:
    """Those that all the targets have kernels for."""
    if "vllm" not in targets:
        return BIT_WIDTHS
    return (4, 8) if symmetric else (4,)


def rounds_head_badly(model_type: str) -> bool:
    """llama.cpp rounds a quantized layer's inputs to 8 bits, and those of GPT-2's head have huge outliers."""
    return model_type == "gpt2"


def embedding_bits(targets: Collection[str]) -> int | None:
    """vLLM needs its embeddings in float, and GGUF can hold those too."""
    return 8 if "gguf" in targets and "vllm" not in targets else None
