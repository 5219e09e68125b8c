"""Splits a language model before its head, so that logits can be made a few tokens at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.kernels.device import ambient_dtype, in_full_precision
from hf_qat.kernels.products import linear
from hf_qat.kernels.projection import WEIGHTS_EXPANDED_AT_ONCE
from hf_qat.layers.base import StopForward
from hf_qat.layers.inputs import QuantizesInputs, float_inputs


@dataclass(frozen=True)
class Head:
    """Turns the last hidden states into logits. Without a weight, its inputs are the logits already."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    factor: float = 1.0
    softcap: float | None = None
    is_centred: bool = False

    def logits(self, hidden: Tensor) -> Tensor:
        return self.narrow_logits(hidden).float()

    def narrow_logits(self, hidden: Tensor) -> Tensor:
        """The logits in the dtype of the product, or in fp32 if they are scaled or capped."""
        if self.weight is None:
            return hidden
        logits = linear(hidden.to(self.weight), self.weight, self.bias)
        if self.factor != 1:
            logits = logits.float() * self.factor
        return logits if self.softcap is None else (logits.float() / self.softcap).tanh() * self.softcap

    def detached(self) -> "Head":
        weight, bias = (None if tensor is None else tensor.detach() for tensor in (self.weight, self.bias))
        return replace(self, weight=weight, bias=bias)

    def copied(self) -> "Head":
        weight, bias = (None if each is None else each.detach().clone() for each in (self.weight, self.bias))
        return replace(self, weight=weight, bias=bias)

    @torch.no_grad()
    def for_softmax(self) -> "Head":
        """A head with the same probabilities, cast once to the dtype of an enclosing autocast."""
        if self.weight is None or (dtype := ambient_dtype(self.weight.device)) == torch.float32:
            return self
        if self.softcap or self.is_centred:
            return replace(self, weight=self.weight.to(dtype))
        # GPT-2's logits share an offset near -100, where bf16 has steps of 0.5.
        centred, mean = torch.empty_like(self.weight, dtype=dtype), self.weight.mean(0)
        for rows in self.row_slices():
            centred[rows] = self.weight[rows] - mean
        return replace(self, weight=centred, is_centred=True)

    def row_slices(self) -> list[slice]:
        """Slices of the weight's rows, each small enough for a CPU's cache."""
        if self.weight is None or not self.weight.is_cpu:
            return [slice(None)]
        stride = max(1, WEIGHTS_EXPANDED_AT_ONCE // self.weight.shape[1])
        return [slice(start, start + stride) for start in range(0, len(self.weight), stride)]

    def tokens_per_chunk(self, hidden: Tensor) -> int:
        """How many tokens to make logits for at once. On a CPU, over 32 MB would be fresh pages each time."""
        classes = hidden.shape[-1] if self.weight is None else len(self.weight)
        return max(1, (7_500_000 if hidden.device.type == "cpu" else 1 << 26) // classes)


class HeadSplit:
    """Runs a model up to its head. A model whose head we cannot reproduce runs whole instead."""

    def __init__(self, model: PreTrainedModel, enabled: bool = True) -> None:
        self._module = model.get_output_embeddings()
        self._verified = self._probe(model) if enabled and isinstance(self._module, nn.Linear) else None

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Any]) -> tuple[Tensor, Head]:
        """The last hidden states, and the head with its live weight. `forward` is the model or wraps it."""
        return self.run_whole(forward, inputs)[:2]

    def run_whole(self, forward: Callable[..., Any], inputs: Mapping[str, Any]) -> tuple[Tensor, Head, Any]:
        """What `run` returns, and the model's outputs too, whose logits may be empty."""
        if self._verified is None:
            outputs = forward(**inputs)
            return outputs["logits"], Head(), outputs
        with self._watching(self._verified, then="skip") as seen:
            outputs = forward(**inputs)
        return *seen[0], outputs

    def read(self, model: PreTrainedModel, inputs: Mapping[str, Any]) -> tuple[Tensor, Head]:
        """`run` for a frozen model. It stops short of the head, which autocast would copy on every call."""
        if self._verified is None:
            return self.run(model, inputs)
        with self._watching(self._verified, then="stop") as seen, suppress(StopForward):
            model(**inputs)
        return seen[0]

    @contextmanager
    def _watching(
        self, head: Head, then: Literal["run", "skip", "stop"]
    ) -> Iterator[list[tuple[Tensor, Head]]]:
        """Collects each input of the model's head, with `head` holding the weight of that call."""
        seen: list[tuple[Tensor, Head]] = []

        def watch(module: nn.Linear, args: tuple[Tensor]) -> tuple[Tensor]:
            seen.append((args[0], replace(head, weight=module.weight, bias=module.bias)))
            if then == "stop":
                raise StopForward
            return (args[0][..., :0, :],) if then == "skip" else args

        with self._module.register_forward_pre_hook(watch):
            yield seen

    @torch.no_grad()
    def _probe(self, model: PreTrainedModel) -> Head | None:
        """Finds what the model does to its head's output, and checks that we can do the same."""
        tokens = torch.arange(1, 5, device=model.device).unsqueeze(0)
        devices = [model.device] if model.device.type == "cuda" else []
        with (
            torch.random.fork_rng(devices),  # dropout must not shift a resumed run's random numbers
            in_full_precision(model.device),
            float_inputs(module for module in model.modules() if isinstance(module, QuantizesInputs)),
            self._watching(Head(), then="run") as seen,
        ):
            actual = type(model).forward(model, input_ids=tokens, use_cache=False, return_dict=True).logits
            if len(seen) != 1:
                return None
            hidden, plain = seen[0]
            raw = plain.logits(hidden)
            if raw.shape != actual.shape:
                return None
            softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
            fitted = float((actual * raw).sum() / raw.square().sum())
            for candidate in (plain, replace(plain, softcap=softcap), replace(plain, factor=fitted)):
                if torch.allclose(candidate.logits(hidden), actual.float(), rtol=1e-5, atol=1e-6):
                    return replace(candidate, weight=None, bias=None)
        return None
