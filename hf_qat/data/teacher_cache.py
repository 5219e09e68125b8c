"""Caches the teacher's final hidden states on disk, with any text that it wrote, a batch to a file."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.data.batching import collated, group_by_length, tokens_in_a_pass
from hf_qat.data.examples import IGNORED_LABEL
from hf_qat.data.sampler import Sampler
from hf_qat.data.sequences import Sequences
from hf_qat.errors import QATError, first_line
from hf_qat.kernels.device import computing_in
from hf_qat.layers.head import HeadSplit
from hf_qat.log import logger, progress
from hf_qat.serialization.cache import cache_entry, cache_root

_TOKENS_IN_A_FILE = 8192
_CACHE_VERSION = 4


class HiddenStateReader:
    """Runs the teacher on sequences that are given, as a `Sampler` does on those that it writes."""

    def __init__(self, model: PreTrainedModel, sequences: Sequences) -> None:
        self._model, self._sequences = model, sequences

    def sequences_at_once(self) -> int:
        return max(1, _TOKENS_IN_A_FILE * len(self._sequences) // len(self._sequences.tokens))

    @torch.no_grad()
    def __call__(self, indices: Tensor, label: str) -> tuple[None, Sequence[Tensor]]:
        """Returns no tokens, and for each sequence the hidden states that predict its tokens with a loss."""
        model, given = self._model, [self._sequences[index] for index in indices.tolist()]
        found: dict[int, Tensor] = {}
        sizes = [len(each["input_ids"]) for each in given]
        for group in group_by_length(sizes, lambda size: tokens_in_a_pass(model.device) // size):
            batch = collated([given[index] for index in group])
            inputs = {"input_ids": batch["input_ids"].to(model.device), "use_cache": False}
            hidden_states = self._split.read(model, inputs)[0].cpu()
            for index, each, labels in zip(group, hidden_states, batch["labels"], strict=True):
                found[index] = each[:-1][labels[1:] != IGNORED_LABEL]
        return None, [found[index] for index in range(len(given))]

    @cached_property
    def _split(self) -> HeadSplit:
        return HeadSplit(self._model)


class LiveHiddenStates:
    """Stands in for the cache as a `Sequences.hidden_states`, by running the teacher on each sequence."""

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences
        self._read: Callable[[int], Tensor] | None = None

    @contextmanager
    def running(self, teacher: PreTrainedModel, dtype: torch.dtype) -> Iterator[None]:
        """Only inside can states be read. The teacher is let go afterwards."""
        reader, device = HiddenStateReader(teacher, self._sequences), teacher.device

        def read(index: int) -> Tensor:
            with computing_in(dtype, device):
                return _narrowed(reader(torch.tensor([index]), "")[1][0])

        self._read = read
        try:
            yield
        finally:
            self._read = None

    def __call__(self, index: int) -> Tensor:
        if self._read is None:
            raise QATError("The teacher's outputs are not cached: read them inside `job.supervising`.")
        return self._read(index)


def with_teacher_outputs(
    key: str,
    given: Sequences,
    maker: HiddenStateReader | Sampler,
    process: tuple[int, int] = (0, 1),
    wait: Callable[[], object] = lambda: None,
    uncached: int = 0,
) -> Sequences:
    """Adds the teacher's outputs to the `given` sequences, from the cache entry that `key` identifies.

    Each `process`, (rank, world size), makes its part of the missing batches. `wait` is their barrier.
    Of the first `uncached` sequences, only what was written is kept.
    """
    count = len(given)
    rank, world = process
    folder = cache_root() / f"teacher-{cache_key((_CACHE_VERSION, key, count, world))}"
    # Free memory sets the batch size, which affects rounding, so the first run's size is kept for later ones.
    plan = folder / "batches.txt"
    if rank == 0 and not plan.is_file():
        with cache_entry(plan) as scratch:
            scratch.write_text(str(min(count, -(-count // (world * maker.sequences_at_once())) * world)))
    wait()
    try:
        parts = torch.arange(count).tensor_split(int(plan.read_text()))
    except (OSError, ValueError) as error:
        raise _unreadable(folder, error) from error
    files = [folder / f"{number}-of-{len(parts)}.safetensors" for number in range(1, len(parts) + 1)]

    mine = range(rank, len(parts), world)
    missing = [index for index in mine if not files[index].is_file()]
    if len(missing) < len(mine):
        logger.info("Reusing %d of %d batches in %s.", len(mine) - len(missing), len(mine), folder)
    for index in progress(missing, "Running the teacher", "batch", show=len(missing) > 1):
        tokens, states = maker(parts[index], f"{index + 1}/{len(parts)}")
        by_index = zip(parts[index].tolist(), states, strict=True)
        _write(files[index], tokens, {at: each for at, each in by_index if at >= uncached})
        del tokens, states, by_index  # or two batches would be held at once
    wait()
    try:
        written = [tokens for tokens in map(_tokens, files) if tokens is not None]
    except (OSError, SafetensorError) as error:
        raise _unreadable(folder, error) from error
    read = partial(
        _hidden_states, [file for file, part in zip(files, parts, strict=True) for _ in range(len(part))]
    )
    return replace(given, tokens=torch.cat(written) if written else given.tokens, hidden_states=read)


def weights_digest(model: PreTrainedModel) -> str:
    """Identifies a model by its weights, since a folder may be trained again, and a Hub model updated."""
    digest = hashlib.sha256()
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def cache_key(described: object) -> str:
    """Names a cache entry after all that it depends on."""
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def _narrowed(hidden_states: Tensor) -> Tensor:
    largest = torch.finfo(torch.float16).max
    return hidden_states.float().clamp(-largest, largest).half()


def _write(path: Path, tokens: Tensor | None, hidden_states: Mapping[int, Tensor]) -> None:
    """Saves a batch. Each sequence's hidden states are named by its index."""
    tensors = {str(index): _narrowed(each) for index, each in hidden_states.items()}
    with cache_entry(path) as scratch:
        save_file(tensors if tokens is None else {**tensors, "tokens": tokens.flatten()}, scratch)


def _hidden_states(file_of: list[Path], index: int) -> Tensor:
    # Mapped anew each time: a map that stayed open would grow resident, and be copied to workers.
    with safe_open(file_of[index], "pt") as file:
        return file.get_tensor(str(index)).clone()


def _tokens(path: Path) -> Tensor | None:
    with safe_open(path, "pt") as file:
        return file.get_tensor("tokens").clone() if "tokens" in file.keys() else None  # noqa: SIM118


def _unreadable(folder: Path, error: Exception) -> QATError:
    return QATError(
        f"The cache in {folder} cannot be read ({first_line(error)}): delete that folder, and give all "
        "processes the same HF_QAT_CACHE."
    )
