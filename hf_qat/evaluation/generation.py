"""Greedy generation, for reading a model's answers beside its reference's."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import torch
from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.data.batching import group_by_length
from hf_qat.evaluation.findings import Answer
from hf_qat.evaluation.scoring import evaluating, shared_context
from hf_qat.kernels.device import in_full_precision
from hf_qat.layers.decoding import distinct_tokens
from hf_qat.log import progress

_OPENINGS = ("The capital of France is", "Once upon a time,", "Water boils when", "def mean(values):")
_QUESTIONS = ("Why is the sky blue?", "What is 12 times 12?", "Write a line about rain.", "Name three birds.")
_NEW_TOKENS = 32
_BATCH_PROMPTS, _BATCH_TOKENS = 8, 8192
_GREEDY = {
    **{"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0},
    **{"num_return_sequences": 1, "return_dict_in_generate": False, "stop_strings": None},
}
"""A model's own settings may ask for sampling or penalties, which would blur the comparison."""


def generate_samples(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, str]]:
    """Returns (prompt, answer) for built-in prompts, which depend only on the tokenizer and the context."""
    context = context_of(model)
    new_tokens = min(_NEW_TOKENS, context // 4)
    prompts = _prompts(tokenizer, room=context - new_tokens)
    answers = generate_answers(model, tokenizer, list(prompts.values()), new_tokens)
    return [(prompt, answer.text) for prompt, answer in zip(prompts, answers, strict=True)]


def generate_answers(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    new_tokens: int,
    other_stops: Collection[int] = (),
    label: str | None = None,
) -> list[Answer]:
    """Each prompt's answer, up to the end of the turn, `new_tokens` or the end of the context.

    With a `label`, it shows a progress bar.
    """
    stops, context = stop_tokens(model, tokenizer) | set(other_stops), context_of(model)

    def capacity(length: int) -> int:
        # A prompt near the end of the context runs alone, so that it cuts no other's answer short.
        is_alone = length + new_tokens > context
        return 1 if is_alone else min(_BATCH_PROMPTS, _BATCH_TOKENS // (length + new_tokens))

    answers, batches = {}, group_by_length(list(map(len, prompts)), capacity)
    for batch in progress(batches, label or "", "batch", show=bool(label)):
        room = min(new_tokens, context - len(prompts[batch[0]]))
        generated = _generate(model, [prompts[index] for index in batch], room, stops)
        for index, tokens in zip(batch, generated, strict=True):
            end = next((at for at, token in enumerate(tokens) if token in stops), None)
            answers[index] = Answer(tokenizer.decode(tokens[:end]), is_cut=end is None)
    return [answers[index] for index in range(len(prompts))]


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    return set(distinct_tokens(model.generation_config.eos_token_id, tokenizer.eos_token_id))


def context_of(*models: PreTrainedModel) -> int:
    return shared_context(*models) or 1 << 20


@torch.no_grad()
def _generate(
    model: PreTrainedModel, prompts: list[list[int]], new_tokens: int, stops: set[int]
) -> list[list[int]]:
    config, length = model.config.get_text_config(), max(map(len, prompts))
    # A tokenizer's own pad token may have no row in the model.
    padding = min((token for token in stops if token < config.vocab_size), default=0)
    padded = torch.tensor([[padding] * (length - len(ids)) + ids for ids in prompts])
    mask = torch.tensor([[0] * (length - len(ids)) + [1] * len(ids) for ids in prompts])
    # The load-balancing loss would be worked out from one token's routing and the whole sequence's mask.
    routing = {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}
    with evaluating(model), in_full_precision(model.device):
        outputs = model.generate(
            input_ids=padded.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=new_tokens,
            eos_token_id=sorted(stops) or None,
            pad_token_id=padding,
            use_cache=True,
            **_GREEDY,
            **routing,
        )
    return outputs[:, length:].tolist()


def _prompts(tokenizer: PreTrainedTokenizerBase, room: int) -> dict[str, list[int]]:
    """Questions in the chat template, if there is one and it leaves room; otherwise openings."""
    questions = {}
    with suppress(TemplateError, ValueError):  # there is no template, or it insists on a system message
        chats = [[{"role": "user", "content": text}] for text in _QUESTIONS]
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        questions = {text: ids for text, ids in zip(_QUESTIONS, encoded, strict=True) if 0 < len(ids) <= room}
    return questions or {text: ids for text in _OPENINGS if 0 < len(ids := tokenizer.encode(text)) <= room}
