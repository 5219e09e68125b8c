"""What a loop that decodes without `generate` has to know of a model."""

import inspect

from torch import nn


def cache_keyword(module: nn.Module) -> str:
    """The argument of its forward pass that takes the cache."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


def distinct_tokens(*given: int | list[int] | tuple[int, ...] | None) -> list[int]:
    """In order. A config's `eos_token_id` may be one token, several or none."""
    tokens = (token for each in given for token in (each if isinstance(each, list | tuple) else [each]))
    return [token for token in dict.fromkeys(tokens) if token is not None]
