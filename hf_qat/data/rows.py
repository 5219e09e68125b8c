"""Turns documents into full rows of tokens."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_qat.data.documents import TOKEN_COLUMN, Documents
from hf_qat.errors import QATError

HELD_OUT_TOKENS = 4096


def held_out_rows(length: int, training_rows: int) -> int:
    return max(1, min(HELD_OUT_TOKENS // length, training_rows // 4))


def split_into_rows(
    documents: Documents, tokenizer: PreTrainedTokenizerBase, length: int, max_rows: int | None, seed: int
) -> tuple[Tensor, Tensor]:
    """Training and held-out rows that share no document. Only as much is tokenized as they need."""
    order = torch.randperm(len(documents), generator=torch.Generator().manual_seed(seed)).tolist()
    wanted = None if max_rows is None else (max_rows + held_out_rows(length, max_rows)) * length
    pool: list[Tensor] = []
    total = longest = 0
    for tokens in _tokenized(documents, order, tokenizer):
        pool.append(tokens)
        total, longest = total + len(tokens), max(longest, len(tokens))
        # Holding out whole documents may take up to one more than the rows need.
        if wanted is not None and total - longest >= wanted:
            break

    held_rows = held_out_rows(length, min(total // length, max_rows or total))
    held: list[Tensor] = []
    train: list[Tensor] = []
    held_count = 0
    for tokens in pool:
        leaves_enough = total - held_count - len(tokens) >= max(length, total // 3)
        if held_count < held_rows * length and leaves_enough:
            held.append(tokens)
            held_count += len(tokens)
        else:
            train.append(tokens)
    if held_count < length:
        raise QATError(
            f"{documents.name} has {total} tokens in {len(pool)} document(s), too few to fill "
            f"one training row and one held-out row of {length} from different documents: add text, "
            "lower --max_length, or give no data so that the model writes its own."
        )
    return _as_rows(train, length)[:max_rows], _as_rows(held, length)[:held_rows]


def scoring_windows(
    documents: Documents, tokenizer: PreTrainedTokenizerBase, length: int, count: int
) -> Tensor:
    """Windows whose starts are evenly spaced from the text's first token to the last possible one."""
    if documents.are_complete:
        parts = list(_tokenized(documents, range(len(documents)), tokenizer))
        tokens = torch.cat(parts) if parts else torch.empty(0)
    else:
        text = "".join(documents[index] for index in range(len(documents)))
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2:
        raise QATError(f"{documents.name} has fewer than two tokens: give more text to score on.")
    length = min(length, len(tokens))
    last = len(tokens) - length
    starts = sorted({last * index // max(1, count - 1) for index in range(count)})
    return torch.stack([tokens[start : start + length] for start in starts]).long()


def _tokenized(
    documents: Documents, order: Iterable[int], tokenizer: PreTrainedTokenizerBase
) -> Iterator[Tensor]:
    end = tokenizer.eos_token_id if documents.are_complete else None
    vocabulary = len(tokenizer)
    for index in order:
        if documents.column == TOKEN_COLUMN:
            tokens = documents.table[index][TOKEN_COLUMN] or []
            if not all(type(token) is int and 0 <= token < vocabulary for token in tokens):
                raise QATError(
                    f"Row {index + 1} of {documents.name} has ids that the model's tokenizer lacks: "
                    "tokenize it with that one, or give text."
                )
            yield torch.tensor(tokens, dtype=torch.int32)
        elif (text := documents[index]).strip():
            tokens = tokenizer(text, verbose=False)["input_ids"]
            yield torch.tensor(
                tokens if end is None or tokens[-1:] == [end] else [*tokens, end], dtype=torch.int32
            )


def _as_rows(documents: list[Tensor], length: int) -> Tensor:
    stream = torch.cat(documents)
    return stream[: len(stream) // length * length].view(-1, length).long()
