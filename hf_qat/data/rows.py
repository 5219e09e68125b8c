"""Turns documents into full rows of tokens."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_qat.data.documents import Documents
from hf_qat.data.examples import Text
from hf_qat.data.packing import Row, packed
from hf_qat.data.shuffling import Spool
from hf_qat.data.tokenizing import DocumentTokenizer
from hf_qat.errors import QATError
from hf_qat.log import logger, progress

HELD_OUT_TOKENS = 4096


@dataclass(frozen=True)
class RowPlan:
    length: int
    max_rows: int | None
    """For training. None takes all the data."""
    seed: int
    masks: bool = False
    """Whether only replies are learned, in documents that have them."""


def held_out_rows(length: int, training_rows: int) -> int:
    return max(1, min(HELD_OUT_TOKENS // length, training_rows // 4))


class Pool:
    """As many tokenized documents as the rows need, drawn at random. Each is trained on or held out."""

    def __init__(
        self,
        documents: Documents,
        tokenizer: PreTrainedTokenizerBase,
        plan: RowPlan,
        store: Spool,
        scratch: Path,
    ) -> None:
        self._plan, self._store = plan, store
        self.lengths: Counter[int] = Counter()
        self.has_masks, self.is_all = False, True
        length, rows = plan.length, plan.max_rows
        wanted = None if rows is None else (rows + held_out_rows(length, rows)) * length
        tokenize = DocumentTokenizer(tokenizer, documents.tally, length if plan.masks else None)
        total = longest = 0
        with closing(documents.shuffled(plan.seed, scratch)) as shuffled:
            for each in progress(tokenize(shuffled), "Reading the data", "document", show=wanted is None):
                store.append(each)
                self.lengths[len(each.ids)] += 1
                self.has_masks |= each.mask is not None
                total, longest = total + len(each.ids), max(longest, len(each.ids))
                # Holding out whole documents may take up to one more than the rows need.
                if wanted is not None and total - longest >= wanted:
                    self.is_all = False
                    break
        self._held_rows = held_out_rows(length, min(total // length, rows or total))
        self._held = self._hold_out(total)
        if not any(self.training()) or not any(self.held_out()):
            raise QATError(
                f"{documents.name} has {total} tokens in {len(store)} document(s), too few to fill one "
                f"training row and one held-out row of {length} from different documents"
                f"{''.join(f' ({event})' for event in documents.tally.events())}: add text, "
                "change --max_length, or give no data so that the model writes its own."
            )

    def training(self) -> Iterator[Row]:
        documents = (self._store[index] for index in range(len(self._store)) if index not in self._held)
        return islice(packed(documents, self._plan.length), self._plan.max_rows)

    def held_out(self) -> Iterator[Row]:
        rows = packed((self._store[index] for index in sorted(self._held)), self._plan.length)
        return rows if self.has_masks else islice(rows, self._held_rows)

    def _hold_out(self, total: int) -> set[int]:
        # Masked rows are padded, so less than a row of them will do.
        least = 1 if self.has_masks else self._plan.length
        wanted = min(self._held_rows * self._plan.length, max(least, total // 4))
        held, count = set(), 0
        for index in range(len(self._store)):
            if count >= wanted:
                break
            size = len(self._store[index].ids)
            if size and total - count - size >= max(least, total // 3):
                held.add(index)
                count += size
        return held


def scoring_text(documents: Documents, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """All the tokens, in order."""
    read = list(documents)
    passages = [each.text for each in read if isinstance(each, Text) and not each.is_complete]
    if len(passages) == len(read):
        tokens = torch.tensor(tokenizer("".join(passages), verbose=False)["input_ids"])
    else:
        parts = [each.ids for each in DocumentTokenizer(tokenizer, documents.tally, None)(read)]
        tokens = torch.from_numpy(np.concatenate(parts)) if parts else torch.empty(0)
    if len(tokens) < 2:
        raise QATError(f"{documents.name} has fewer than two tokens: give more text to score on.")
    for event in documents.tally.events():
        logger.warning("%s.", event)
    return tokens.long()


def scoring_windows(
    documents: Documents, tokenizer: PreTrainedTokenizerBase, length: int, count: int
) -> Tensor:
    """Windows whose starts are evenly spaced from the text's first token to the last possible one."""
    tokens = scoring_text(documents, tokenizer)
    length = min(length, len(tokens))
    last = len(tokens) - length
    count = min(count, last + 1)
    starts = sorted({last * index // max(1, count - 1) for index in range(count)})
    return torch.stack([tokens[start : start + length] for start in starts])
