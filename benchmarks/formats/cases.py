"""The cases of the benchmark of formats: each is one method on one model, in one format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.quality.cases import GPT2, INSTRUCT, OURS, TOKENS

LLAMA_QUANTIZE, AUTO_ROUND, GPTQ = "llama-quantize", "AutoRound", "GPTQ"
GGUF_TYPES = ("IQ4_NL", "Q4_K_M", "Q3_K_M")
FP4_GROUP_SIZES = {"NVFP4": 16, "MXFP4": 32}
FP4_LEVELS = 15
FLOAT_HEAD = "F16 head"
"""For GPT-2: llama.cpp rounds a quantized head's inputs to 8 bits, which their outliers do not survive."""
UNTUNED = "no tuning"
_HALF_THE_TOKENS = ("IQ4_NL", "Q3_K_M")
"""Our cases that lead by so much that they need not take the time for all of them."""


@dataclass(frozen=True)
class Case:
    model: str
    format: str
    """A type of llama-quantize, or an FP4 format. Our GGUF file is a mix no larger than the type's files."""
    method: str
    variant: str = ""

    @property
    def name(self) -> str:
        return "/".join([self.model_name, self.format, self.method, self.variant]).rstrip("/")

    @property
    def model_name(self) -> str:
        return self.model.rpartition("/")[2]

    def folder(self, cache: Path) -> Path:
        return cache / self.model_name / "-".join(self.name.split("/")[1:]).replace(" ", "-")

    @property
    def is_gguf(self) -> bool:
        return self.format in GGUF_TYPES

    @property
    def settings(self) -> dict[str, Any]:
        """The method's flags or keywords, beside the model and the calibration text."""
        if self.method == OURS:
            grid = {"target": "gguf"} if self.is_gguf else {"grid": self.format.lower()}
            tokens = TOKENS // 2 if self.format in _HALF_THE_TOKENS else TOKENS
            # Training on the calibration's own tokens takes a fifth of the time, and gains little.
            return {**grid, "train_tokens": tokens, "num_train_epochs": 0, "train_mode": "full"}
        if self.method == LLAMA_QUANTIZE:
            return {"token-embedding-type": "f16"} if self.variant == FLOAT_HEAD else {}
        if self.method == GPTQ:
            # Its widest search of scales, weighted by the inputs. Despite the name, it serves MXFP4 too.
            return {"preset": f"{self.format}A16", "observer": "nvfp4_expanded_imatrix", "actorder": "weight"}
        effort = {"iters": 0} if self.variant == UNTUNED else {"iters": 200, "enable_alg_ext": True}
        if self.is_gguf:
            return {"scheme": f"GGUF:{self.format}", "export": f"gguf:{self.format.lower()}", **effort}
        weights_alone = {"act_bits": 16, "act_data_type": "float"}
        return {"scheme": self.format, **weights_alone, **effort, "enable_torch_compile": True}


def _cases(model: str) -> list[Case]:
    """The peers come first, since their sizes limit ours."""
    heads = ("", FLOAT_HEAD) if model == GPT2 else ("",)
    return [
        *(Case(model, kind, LLAMA_QUANTIZE, head) for head in heads for kind in GGUF_TYPES),
        # AutoRound writes no IQ types.
        *(Case(model, kind, AUTO_ROUND, effort) for effort in (UNTUNED, "") for kind in GGUF_TYPES[1:]),
        *(Case(model, kind, OURS) for kind in GGUF_TYPES),
        # Where K types do not fit a width, AutoRound's Q3_K_M is much larger than llama-quantize's.
        *([Case(model, "Q3_K_M", OURS, AUTO_ROUND)] if model == INSTRUCT else []),
        *(Case(model, kind, method) for kind in FP4_GROUP_SIZES for method in (GPTQ, AUTO_ROUND, OURS)),
    ]


CASES = [case for model in (INSTRUCT, GPT2) for case in _cases(model)]
