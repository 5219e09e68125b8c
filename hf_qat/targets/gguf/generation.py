"""A generation config as GGUF metadata: what ends a reply, and how one is sampled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import Keys
from transformers import GenerationConfig

from hf_qat.errors import QATError
from hf_qat.layers.decoding import distinct_tokens

# GGUF has no list of stop tokens. llama.cpp also stops at three of those for filling in the middle.
_STOPS = (
    *(Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID),
    *(Keys.Tokenizer.FIM_PAD_ID, Keys.Tokenizer.FIM_SEP_ID, Keys.Tokenizer.FIM_REP_ID),
)
_SAMPLING = {
    "temperature": (Keys.General.SAMPLING_TEMP, float),
    "top_k": (Keys.General.SAMPLING_TOP_K, np.int32),
    "top_p": (Keys.General.SAMPLING_TOP_P, float),
    "min_p": (Keys.General.SAMPLING_MIN_P, float),
    "repetition_penalty": (Keys.General.SAMPLING_PENALTY_REPEAT, float),
}


def stop_metadata(tokenizer_eos: int | None, generation: GenerationConfig, size: int) -> dict[str, int]:
    """The stop tokens under GGUF's keys, without ids beyond the model's vocabulary of `size` tokens."""
    stops = [index for index in distinct_tokens(tokenizer_eos, generation.eos_token_id) if index < size]
    if not stops:  # llama.cpp would take an ordinary token for it
        raise QATError("llama.cpp needs an end token: set the tokenizer's eos_token, and save it again.")
    if len(stops) > len(_STOPS):
        raise QATError(
            f"GGUF holds {len(_STOPS)} stop tokens, and this model has {len(stops)}: shorten eos_token_id in "
            "its generation_config.json."
        )
    return dict(zip(_STOPS, stops, strict=False))


def sampling_metadata(generation: GenerationConfig, context: int) -> dict[str, Any]:
    """The sampling options that the config states. The runtime's defaults hold for the rest."""
    stated = {name: value for name in _SAMPLING if (value := getattr(generation, name)) is not None}
    if generation.do_sample is not None:
        stated = {"temperature": 1, **stated} if generation.do_sample else {**stated, "temperature": 0}
    metadata = {key: kind(stated[name]) for name, (key, kind) in _SAMPLING.items() if name in stated}
    if "repetition_penalty" in stated:  # transformers penalizes all earlier tokens, and llama.cpp the last 64
        metadata[Keys.General.SAMPLING_PENALTY_LAST_N] = np.int32(context)
    return metadata


def read_generation(metadata: Mapping[str, Any]) -> GenerationConfig:
    """The generation config that a GGUF file's metadata describes."""
    stated = {name: metadata[key] for name, (key, _) in _SAMPLING.items() if key in metadata}
    if stated.get("temperature"):
        stated["do_sample"] = True
    else:
        stated = {name: value for name, value in stated.items() if name == "repetition_penalty"}
    return GenerationConfig(eos_token_id=[metadata[key] for key in _STOPS if key in metadata], **stated)
