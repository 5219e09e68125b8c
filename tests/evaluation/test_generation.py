from itertools import takewhile

import pytest
import torch

from hf_qat.evaluation.generation import generate_answers, generate_samples
from tests import tiny


@pytest.mark.parametrize(
    ("architecture", "template", "framed"),
    [
        ("gpt2", None, "{}"),
        ("llama", "Q: {{ messages[0].content }}{{ ' A:' if add_generation_prompt }}", "Q: {} A:"),
        ("llama", "{{ 'too long ' * 9 }}{{ messages[0].content }}", "{}"),
        ("llama", "{{ raise_exception('no system message') }}", "{}"),
    ],
)
def test_the_batch_gives_each_prompt_its_own_greedy_text(architecture, template, framed):
    model, tokenizer = tiny.build(architecture), tiny.tokenizer()
    tokenizer.chat_template = template
    model.generation_config.update(do_sample=True, repetition_penalty=2.0)
    samples = generate_samples(model, tokenizer)
    assert len(samples) == 4
    for prompt, text in samples:
        tokens, new = tokenizer(framed.format(prompt))["input_ids"], []
        while len(new) < 16 and tokenizer.eos_token_id not in new:
            new.append(int(tiny.logits(model, torch.tensor([tokens + new]))[0, -1].argmax()))
        assert text == tokenizer.decode(new, skip_special_tokens=True)


def test_what_a_model_is_set_to_return_changes_nothing():
    model = tiny.build("mixtral", output_router_logits=True)
    model.generation_config.update(
        do_sample=True, num_return_sequences=2, return_dict_in_generate=True, stop_strings=["a"]
    )
    plain = tiny.build("mixtral")
    assert generate_samples(model, tiny.tokenizer()) == generate_samples(plain, tiny.tokenizer())


def test_a_pad_token_beyond_the_embedding_is_not_used():
    model, tokenizer = tiny.build("llama"), tiny.tokenizer()
    expected = generate_samples(model, tokenizer)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    assert generate_samples(model, tokenizer) == expected


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "qwen3_5_text"])
def test_answers_in_batches_are_those_of_each_prompt_alone(architecture):
    """The longest prompts reach the end of the context, and others a token that ends the turn."""
    model, tokenizer = tiny.build(architecture), tiny.tokenizer()
    prompts = [tiny.tokens(1, length, seed=length)[0].tolist() for length in (61, 3, 40, 9, 1, 60, 17)]
    alone = [list(prompt) for prompt in prompts]
    for tokens in alone:
        for _ in range(min(6, 64 - len(tokens))):
            tokens.append(int(tiny.logits(model, torch.tensor([tokens]))[0, -1].argmax()))
    stop = alone[2][42]
    answers = generate_answers(model, tokenizer, prompts, 6, [stop])
    for prompt, tokens, answer in zip(prompts, alone, answers, strict=True):
        new = list(takewhile(lambda token: token not in (0, stop), tokens[len(prompt) :]))
        assert (answer.text, answer.is_cut) == (tokenizer.decode(new), prompt + new == tokens)
    assert {answer.is_cut for answer in answers} == {True, False}
