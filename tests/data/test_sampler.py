import pytest
import torch
from transformers import OpenAIGPTConfig, OpenAIGPTLMHeadModel

from hf_qat.data.openings import FREE, make_prompts
from hf_qat.data.sampler import Sampler
from hf_qat.errors import QATError
from hf_qat.layers.head import HeadSplit
from tests import tiny


def sample(model, prompts):
    return Sampler(model, prompts, seed=0)(torch.arange(len(prompts)), "")


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2", "opt"])
def test_hidden_states_are_those_of_a_plain_forward_pass(architecture):
    model, prompts = tiny.build(architecture), make_prompts(tiny.tokenizer(), 5, 24, seed=0)
    attention = model.config._attn_implementation
    tokens, hidden_states = sample(model, prompts)
    assert model.config._attn_implementation == attention
    assert torch.equal(tokens[prompts != FREE], prompts[prompts != FREE])
    expected, _ = HeadSplit(model).run(model, {"input_ids": tokens})
    torch.testing.assert_close(torch.stack(hidden_states), expected[:, :-1], atol=1e-4, rtol=0)


def test_tokens_follow_the_models_distribution():
    model, prompts = tiny.build("llama", initializer_range=0.3), torch.tensor([[5, FREE]]).repeat(20_000, 1)
    drawn = sample(model, prompts)[0][:, 1]
    expected = tiny.logits(model, prompts[:1, :1])[0, 0].softmax(-1)
    torch.testing.assert_close(
        drawn.bincount(minlength=tiny.VOCABULARY) / len(drawn), expected, atol=0.01, rtol=0
    )


def test_a_chat_model_also_writes_chats():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    openings = [tokenizer.decode(row[row != FREE]) for row in make_prompts(tokenizer, 8, 32, seed=0)]
    assert openings.count("[user]") == 3
    assert openings[2].startswith("import ") and openings[4].startswith("Die ")


def test_a_model_that_ignores_the_cache_is_refused():
    config = OpenAIGPTConfig(vocab_size=tiny.VOCABULARY, n_embd=64, n_layer=2, n_head=4, n_positions=32)
    with pytest.raises(QATError, match="--train_file"):
        sample(OpenAIGPTLMHeadModel(config).eval(), make_prompts(tiny.tokenizer(), 4, 16, seed=0))
