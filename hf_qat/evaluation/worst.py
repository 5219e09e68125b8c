"""Finds the chats of a scored file that a model does worst on, and makes a question of each."""

import math

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_qat.evaluation.findings import Question
from hf_qat.evaluation.scored import Scored
from hf_qat.evaluation.scores import Scores, exp
from hf_qat.formats.public import last_part

WORST_CHATS = 5


def worst_chats(
    scored: Scored, model: Scores, reference: Scores, objective: str, tokenizer: PreTrainedTokenizerBase
) -> list[Question]:
    """Worst first, by what the objective lowers. Each asks for the chat's last reply."""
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
