"""A few greedy generations, for reading beside the float model's."""

import torch
from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.evaluation.scoring import context_limit, evaluating
from hf_qat.kernels.device import computing_in

_OPENINGS = ("The capital of France is", "Once upon a time,", "Water boils when", "def mean(values):")
_QUESTIONS = ("Why is the sky blue?", "What is 12 times 12?", "Write a line about rain.", "Name three birds.")
_NEW_TOKENS = 32
_GREEDY = {
    **{"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0},
    **{"num_return_sequences": 1, "return_dict_in_generate": False, "stop_strings": None},
}
"""A model's own settings may ask for sampling or penalties, which would blur the comparison."""


@torch.no_grad()
def generate_samples(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, str]]:
    """(prompt, what follows) for fixed prompts. Models with one tokenizer and context get the same ones."""
    config = model.config.get_text_config()
    context = context_limit(config) or 1 << 20
    new_tokens = min(_NEW_TOKENS, context // 4)
    prompts = _prompts(tokenizer, room=context - new_tokens)
    if not prompts:
        return []
    # A tokenizer's class may add a pad token that the model has no row for.
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    padding = next(each for each in candidates if each is not None and each < config.vocab_size)
    length = max(map(len, prompts.values()))
    rows = torch.tensor([[padding] * (length - len(ids)) + ids for ids in prompts.values()])
    mask = torch.tensor([[0] * (length - len(ids)) + [1] * len(ids) for ids in prompts.values()])
    # The load-balancing loss would be worked out from one token's routing and the whole row's mask.
    routing = {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}
    with evaluating(model), computing_in(torch.float32, model.device):
        outputs = model.generate(
            input_ids=rows.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=new_tokens,
            pad_token_id=padding,
            use_cache=True,
            **_GREEDY,
            **routing,
        )
    return list(
        zip(prompts, tokenizer.batch_decode(outputs[:, length:], skip_special_tokens=True), strict=True)
    )


def _prompts(tokenizer: PreTrainedTokenizerBase, room: int) -> dict[str, list[int]]:
    """Questions in the chat template, if there is one and it leaves room; otherwise openings."""
    for encoded in (_as_chats(tokenizer), {text: tokenizer(text)["input_ids"] for text in _OPENINGS}):
        if fitting := {text: ids for text, ids in encoded.items() if 0 < len(ids) <= room}:
            return fitting
    return {}


def _as_chats(tokenizer: PreTrainedTokenizerBase) -> dict[str, list[int]]:
    if not tokenizer.chat_template:
        return {}
    chats = [[{"role": "user", "content": text}] for text in _QUESTIONS]
    try:
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
    except (TemplateError, ValueError):  # such as a template that insists on a system message
        return {}
    return dict(zip(_QUESTIONS, encoded["input_ids"], strict=True))
