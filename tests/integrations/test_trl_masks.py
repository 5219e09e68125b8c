"""Our tokens and masks beside those of SFTTrainer's prepared data set."""

import re
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_qat.data.documents import read_file
from hf_qat.data.tally import Tally
from hf_qat.data.tokenizing import DocumentTokenizer
from tests import tiny
from tests.data.samples import chat, write

trl = pytest.importorskip("trl")

BLOCKS = (
    "{% for m in messages %}[{{ m.role }}] {% if m.role == 'assistant' %}so: {% generation %}{{ m.content }}"
    "<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
SENTENCES = tiny.sentences(14)
CHATS = [chat(*SENTENCES[:2]), chat(" Hi ", "\n\n<b>Été</b> ", *SENTENCES[:2]), chat(*SENTENCES)]
CALLS = [
    *chat("Rain?"),
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"type": "function", "function": {"name": "rain", "arguments": {"city": "Oslo", "days": 2}}}
        ],
    },
    {"role": "tool", "content": "Yes"},
    {"role": "assistant", "content": "It does."},
]
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "Whether it rains."}}]


def shipped(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def merging_tokenizer(template):
    """Its tokens run over the start of a reply, and it has the template's special ones."""
    core = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\w+|\n+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()
    special = sorted({"<end>", "<s>", *re.findall(r"<\|\w+\|>|<\w+_turn>|</?think>", template or "")})
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator([" ".join(SENTENCES), "\n\n\n"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<end>", chat_template=template
    )


@pytest.fixture
def ours(tmp_path):
    def tokenize(template, rows):
        documents = read_file(write(tmp_path / "a.jsonl", rows), learns=True)
        examples = DocumentTokenizer(merging_tokenizer(template), Tally(), learns=True)(documents)
        return [(ids.tolist(), np.where(mask, ids, -100).tolist()) for ids, mask, _ in examples]

    return tokenize


@pytest.fixture
def theirs(tmp_path):
    def prepare(template, rows, **settings):
        config = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, max_length=None, **settings)
        data = Dataset.from_list(rows, on_mixed_types="use_json")
        trainer = trl.SFTTrainer(
            tiny.build("llama"), config, train_dataset=data, processing_class=merging_tokenizer(template)
        )
        return [(row["input_ids"], row["labels"]) for row in trainer.train_dataset]

    return prepare


@pytest.mark.parametrize(
    "name", ["blocks", "smollm2", "llama3", "gemma3", "phi3", "qwen2_5", "qwen3_training"]
)
def test_chats(name, ours, theirs):
    template, rows = BLOCKS if name == "blocks" else shipped(name), [{"messages": each} for each in CHATS]
    if name.startswith("qwen"):
        rows = [{**row, "tools": TOOLS} for row in [*rows, {"messages": CALLS}]]
    assert ours(template, rows) == theirs(template, rows, assistant_only_loss=True)


@pytest.mark.parametrize("name", ["blocks", "smollm2", "qwen3"])
def test_a_chat_as_prompt_and_completion(name, ours, theirs):
    template = BLOCKS if name == "blocks" else shipped(name)
    rows = [{"prompt": each[:-1], "completion": each[-1:]} for each in CHATS]
    if name == "qwen3":
        rows = [
            {**row, "chat_template_kwargs": {"enable_thinking": each}}
            for row in rows
            for each in (True, False)
        ]
    assert ours(template, rows) == theirs(template, rows, assistant_only_loss=name == "blocks")


def test_text_as_prompt_and_completion(ours, theirs):
    rows = [{"prompt": SENTENCES[0][:at], "completion": SENTENCES[0][at:]} for at in range(8, 16)]
    assert ours(None, rows) == theirs(None, rows)


@pytest.mark.parametrize("inside", [False, True])
def test_each_reasoning_turn_under_qwen3_is_the_completion_of_the_chat_so_far(inside, ours, theirs):
    turns = chat(*SENTENCES[:6])
    for turn in turns[1::2]:
        thought = f"Why {turn['content']}"
        turn |= (
            {"content": f"<think>\n{thought}\n</think>\n\nYes"} if inside else {"reasoning_content": thought}
        )
    rule = {"role": "system", "content": "Be brief."}
    pairs = [{"prompt": [rule, *turns[:at]], "completion": [turns[at]]} for at in (5, 3, 1)]
    rows = [{"messages": [{**rule, "role": "developer"}, *turns]}]
    assert ours(shipped("qwen3"), rows) == theirs(shipped("qwen3"), pairs)
