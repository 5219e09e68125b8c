"""The questions that a model and its reference answer: the user's prompts, and the worst-scored chats."""

import json
import math
from itertools import islice
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_qat.data.documents import read_records
from hf_qat.data.examples import Chat, Completion, Record
from hf_qat.data.readers.cells import Row, is_blank
from hf_qat.data.readers.chats import is_chat
from hf_qat.data.readers.columns import CHATS, PROMPTS, REPLIES, RowReader
from hf_qat.data.readers.reading import Reading
from hf_qat.data.tally import Tally
from hf_qat.data.tokenizing import DocumentTokenizer, added_bos, with_one_bos
from hf_qat.errors import QATError
from hf_qat.evaluation.findings import Question
from hf_qat.evaluation.scored import Scored
from hf_qat.evaluation.scores import Scores, exp
from hf_qat.log import logger
from hf_qat.serialization.redaction import last_part

MOST_PROMPTS, MOST_TOKENS = 100, 8192
_LEAST_ANSWER = 16
_NO_REPLY = "\ue001"
"""Stands in for a missing reply, so that the row is read just as a row to train on would be."""
WORST_CHATS = 5


def read_prompts(
    path: str, reading: Reading, tokenizer: PreTrainedTokenizerBase, context: int
) -> list[Question]:
    """Reads lines of text, or rows that hold a prompt or a chat, with or without the expected reply."""
    records = (each for each in read_records(path, reading) if not all(map(is_blank, each[1].values())))
    rows, tally = list(islice(records, MOST_PROMPTS + 1)), Tally()
    if not rows:
        raise QATError(f"--prompts {path} holds no prompt: write one on each line.")
    if len(rows) > MOST_PROMPTS:
        raise QATError(
            f"--prompts {path} holds over {MOST_PROMPTS} prompts, which are answered to be read: keep that "
            "many, and score the rest as a file of chats."
        )
    questions, limit = [], min(MOST_TOKENS, context - min(_LEAST_ANSWER, context // 4))
    for place, row in rows:
        question = _question(_example((place, row), path, reading, tokenizer, tally), tokenizer, tally)
        if len(question.ids) > limit:
            raise QATError(
                f"{place} is a prompt of {len(question.ids):,} tokens, and --prompts takes {limit:,} with "
                "this model: shorten or remove it."
            )
        questions.append(question)
    for event in tally.events():
        logger.info("In --prompts: %s.", event)
    return questions


def _example(
    record: Record, path: str, reading: Reading, tokenizer: PreTrainedTokenizerBase, tally: Tally
) -> Chat | Completion:
    place, row = record
    cells = Row(place, row)

    def has(*names: str | None) -> bool:
        return all(name and not is_blank(cells.get(name)) for name in names)

    chats = (name for name in (reading.text_column, *CHATS) if name and is_chat(cells.get(name)))
    prompts = [
        reading.prompt_column or [""],
        *([name or ""] for name in (*PROMPTS, "text", reading.text_column)),
    ]
    if chat := next(chats, None):
        columns: dict[str, Any] = {"text_column": chat, "prompt_column": None, "completion_column": None}
    elif prompt := next((names for names in prompts if has(*names)), None):
        reply = next((name for name in (reading.completion_column, *REPLIES, "expected") if has(name)), None)
        if reply is None:
            # Without a template a line is continued as it is, which is what `completion` means.
            reply = "completion" if prompt == ["text"] and not tokenizer.chat_template else "response"
            row = {key: value for key, value in row.items() if not is_blank(value)} | {reply: _NO_REPLY}
        columns = {"text_column": None, "prompt_column": prompt, "completion_column": reply}
    else:
        raise QATError(f"{place} has no prompt among {list(row)[:20]}: name its column prompt or messages.")
    reader = RowReader(Reading(**reading.reading_flags() | columns), tally, learns=False)
    example = next(reader.documents([(place, row)], path), None)
    if not isinstance(example, Chat | Completion):
        raise QATError(f"{place} has no prompt: add one, or remove that row.")
    return example


def _question(example: Chat | Completion, tokenizer: PreTrainedTokenizerBase, tally: Tally) -> Question:
    place = last_part(example.place)
    if isinstance(example, Chat) and example.plain and not tokenizer.chat_template:
        example = example.plain
    if isinstance(example, Completion):
        if not example.is_dialogue:
            ids = with_one_bos(tokenizer(example.prompt, verbose=False)["input_ids"], added_bos(tokenizer))
            return Question(place, example.prompt, ids, _expected(example.completion))
        example = example.as_chat()
    turns, expected = example.messages, None
    if turns[-1]["role"] == "assistant":
        turns, expected = turns[:-1], _expected(_said(turns[-1]))
    if not turns:
        raise QATError(f"{example.place} has nothing before its reply: add a prompt, or remove that row.")
    ids = DocumentTokenizer(tokenizer, tally).prompt(example._replace(messages=turns, replies=[]))
    shown = [f"{turn['role']}: {_said(turn)}" for turn in turns]
    return Question(place, "\n".join(shown) if len(turns) > 1 else _said(turns[0]), ids, expected)


def _said(turn: dict[str, Any]) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
    return "\n".join(filter(None, [turn["content"], *calls]))


def _expected(reply: str) -> str | None:
    return None if reply == _NO_REPLY else reply or None


def worst_chats(
    scored: Scored, model: Scores, reference: Scores, objective: str, tokenizer: PreTrainedTokenizerBase
) -> list[Question]:
    """The chats with the highest KL or loss, by the `objective`. Each asks for the chat's last reply."""
    measure = model.kls if objective == "distill" else model.losses
    chats = sorted(scored.chats(), key=lambda chat: -np.nan_to_num(measure[chat[0]], nan=math.inf))
    questions = []
    for index, examples in chats[:WORST_CHATS]:
        ids, mask, place = examples[-1]
        assert mask is not None
        start, end = np.flatnonzero(np.diff(mask, prepend=False, append=False))[-2:]
        prompt, reply = ids[:start].tolist(), ids[start:end].tolist()
        room = scored.context and scored.context - min(len(reply), scored.context // 4)
        if room and len(prompt) > room:
            opening = [] if scored.bos is None else [scored.bos]
            prompt = opening + prompt[len(opening) - room :]
        figures = {
            "perplexity": exp(model.losses[index]),
            "reference_perplexity": exp(reference.losses[index]),
            "kl": model.kls[index],
        }
        shown, expected = tokenizer.decode(prompt), tokenizer.decode(reply)
        questions.append(Question(last_part(place), shown, prompt, expected, scored.name, figures))
    return questions
