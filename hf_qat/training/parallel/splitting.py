"""Splits a language model into pipeline stages between its blocks, with no architecture-specific code.

Every stage runs the stock forward pass, which works out masks and positions. In it, the modules of other
stages are stubs: earlier ones return the hidden states that the previous stage sent, and later ones end it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.calibration.hooks import hooked
from hf_qat.calibration.stacks import wrapped
from hf_qat.errors import QATError
from hf_qat.integrations.private_names import tree_leaves
from hf_qat.layers.base import block_lists

_USE_FSDP = "use FSDP instead of --pipeline_stages."
_PROBE = (5, 7)
"""The shape of a probing batch. No model has such widths, so they show which dimensions follow the batch."""


def stage_bounds(model: PreTrainedModel, stages: int) -> list[int]:
    """Stage s has the blocks from bounds[s] up to bounds[s + 1]. A model on the meta device will do."""
    lists, name = list(block_lists(model)), type(model).__name__
    ties = [key for pair in model.all_tied_weights_keys.items() for key in pair]
    if len(lists) != 1 or any(key.startswith(f"{block}.") for key in ties for block in lists[0]):
        raise QATError(f"A {name} is not one stack of separate blocks, so it cannot be split: {_USE_FSDP}")
    if getattr(model.config, "output_router_logits", False):
        raise QATError(f"The load-balancing loss of a {name} needs all of its blocks: {_USE_FSDP}")
    costs = [sum(map(torch.numel, block.parameters())) for block in lists[0].values()]
    if stages > len(costs):
        raise QATError(
            f"--pipeline_stages {stages} is more than the model's blocks: use at most {len(costs)}."
        )
    # A matmul's cost is its weight's size. Embedding lookups are free, and the head is on the last stage.
    totals = [0, *accumulate(costs)]
    whole, bounds = totals[-1] + model.get_output_embeddings().weight.numel(), [0]
    for stage in range(1, stages):
        allowed = range(bounds[-1] + 1, len(costs) - (stages - stage) + 1)
        bounds.append(min(allowed, key=lambda cut: abs(totals[cut] - whole * stage / stages)))
    return [*bounds, len(costs)]


class Outline:
    """A model's `blocks` and the modules with parameters before (`prelude`) and after (`ending`) them.

    They are found by running the model with its blocks skipped, which also checks that it can be split.
    """

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        tokens = torch.ones(_PROBE, dtype=torch.long, device=model.device)
        self.blocks = next(block_lists(model))
        inside = {module for block in self.blocks.values() for module in block.modules()}
        holders = [m for m in model.modules() if m not in inside and list(m.parameters(recurse=False))]
        self._outputs: dict[nn.Module, Any] = {}
        try:
            self._hidden, arguments = self._probe(model, tokens, holders)
            with self.stubbed_prelude(_PROBE):
                _, again = self._probe(model, tokens, [])
            can_split = len(arguments) == len(again) and all(map(torch.equal, arguments, again))
        except (TypeError, ValueError, IndexError, AttributeError, RuntimeError):  # its blocks return more
            can_split = False
        if not can_split:
            raise QATError(
                f"The blocks of a {type(model).__name__} share more than hidden states: {_USE_FSDP}"
            )
        self.prelude = list(self._outputs)
        self.ending = [module for module in holders if module not in self._outputs]

    def hidden_shape(self, batch: Sequence[int]) -> torch.Size:
        """The shape of the hidden states between blocks, for token ids of the shape `batch`."""
        return _reshaped(self._hidden, batch)

    @contextmanager
    def stubbed_prelude(self, batch: Sequence[int]) -> Iterator[None]:
        """Makes the modules before the blocks return zeros, for a stage that lacks their parameters."""
        with ExitStack() as stubs:
            for module, output in self._outputs.items():
                zeros = partial(output.new_zeros, _reshaped(output, batch))
                stubs.enter_context(wrapped([module], stub(zeros)))
            yield

    def _probe(
        self, model: PreTrainedModel, tokens: Tensor, watched: list[nn.Module]
    ) -> tuple[Tensor, list[Tensor]]:
        """The blocks' input and other tensor arguments. Records the `watched` modules that run first."""
        inputs: list[Tensor] = []
        arguments: list[Tensor] = []

        def record_output(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if not inputs:
                self._outputs[module] = output

        def record(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if inputs and hidden_states is not inputs[0]:
                raise ValueError("The model does something of its own between its blocks.")
            inputs.append(hidden_states)
            arguments.extend(each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
            return hidden_states

        with hooked(watched, record_output, after=True), wrapped(list(self.blocks.values()), record):
            model(input_ids=tokens, use_cache=False, logits_to_keep=1)
        return inputs[0], arguments


def _reshaped(probed: Tensor, batch: Sequence[int]) -> torch.Size:
    sizes = dict(zip((*_PROBE, math.prod(_PROBE)), (*batch, math.prod(batch)), strict=True))
    return torch.Size(sizes.get(size, size) for size in probed.shape)


def stub(make: Callable[[], Tensor]) -> Callable[..., Tensor]:
    """A replacement for a forward pass, which ignores its inputs and returns `make()`."""
    return lambda *args, **kwargs: make()
