import json
import re
from itertools import groupby
from unittest.mock import patch

import datasets
import numpy as np
import pytest
from transformers import ByT5Tokenizer

from hf_qat.data.chats.rendering import HIDDEN_IN_PROMPT, NOT_IN_LOSS, SPLIT
from hf_qat.data.documents import read_file
from hf_qat.data.examples import Chat, Completion, Text, TokenIds
from hf_qat.data.openings import make_prompts
from hf_qat.data.packing import split_example
from hf_qat.data.readers.chats import REASONING_NAMES
from hf_qat.data.tally import METADATA, Tally
from hf_qat.data.tokenizing import CUT, NO_END, NO_REPLY, NOTHING_LEFT, DocumentTokenizer, Tokenized
from tests import tiny
from tests.data.samples import TEMPLATE, chat, chat_tokenizer, write

TWO_TURNS = "[user]Hi<end>[assistant]«Hello<end>»[user]Bye<end>[assistant]«Ciao<end>»"
CALL = {"name": "weather", "arguments": json.dumps({"city": "Oslo"})}


@pytest.fixture
def marked(tmp_path):
    """Each row as it is tokenized, with what is learned in «»."""

    def read(rows, tokenizer=None, length=128, tally=None, path=None):
        tokenizer = tokenizer or chat_tokenizer()
        documents = read_file(path or write(tmp_path / "a.jsonl", rows))
        results = []
        for ids, mask, _ in DocumentTokenizer(tokenizer, tally or Tally(), length, True)(documents):
            runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
            spans = [(learned, tokenizer.decode([token for token, _ in run])) for learned, run in runs]
            results.append("".join(f"«{text}»" if learned else text for learned, text in spans))
        return results

    return read


def test_only_replies_are_learned_in_every_form_of_chat(marked):
    turns = chat("Hi", "Hello", "Bye", "Ciao")
    shared = [{"from": {"user": "human"}.get(t["role"], "gpt"), "value": t["content"]} for t in turns]
    for row in {"messages": turns}, {"conversations": shared}, {"Messages ": json.dumps(turns)}:
        assert marked([row]) == [TWO_TURNS]
    only_last = TWO_TURNS.replace("«", "", 1).replace("»", "", 1)
    assert marked([{"prompt": turns[:3], "completion": turns[3:]}]) == [only_last]


def test_prompts_and_completions(marked):
    assert marked([{"prompt": "2+2=", "completion": "4"}]) == ["2+2=«4<end>»"]
    alpaca = [{"instruction": "Add.", "input": "2 2", "output": "4"}]
    assert marked(alpaca) == ["[user]Add.\n\n2 2<end>[assistant]«4<end>»"]
    assert marked(alpaca, tiny.tokenizer()) == ["Add.\n\n2 2\n«4<end>»"]
    assert marked([{"input_ids": [65, 66, 67], "labels": [-100, -100, 67]}]) == ["ab«c»"]


def test_a_template_that_renders_the_last_reply_differently(marked):
    thinks = "{% if loop.last and m.role == 'assistant' %}(think){% endif %}{{ m.content }}"
    tokenizer = chat_tokenizer(TEMPLATE.replace("{{ m.content }}", thinks))
    rows = [{"messages": chat("Hi", "Hello", "Bye", "Ciao")}]
    assert marked(rows, tokenizer) == [TWO_TURNS.replace("Ciao", "(think)Ciao")]


def test_a_cut_reply_is_still_learned_and_a_lost_one_is_counted(marked):
    rows = [chat("Hi", "A long reply"), chat("A very long question", "No"), chat("Hi"), chat("Hi", "Yes")]
    tally = Tally()
    results = marked([{"messages": row} for row in rows], length=26, tally=tally)
    assert results == ["[user]Hi<end>[assistant]«A long»", "[user]Hi<end>[assistant]«Yes<end>»"]
    assert tally.counts == {CUT: 1, NOTHING_LEFT: 1, NO_REPLY: 1}
    assert tally.first_places[NOTHING_LEFT].endswith("a.jsonl, line 2")


@pytest.mark.parametrize("kind", ["openai", "sharegpt", "parquet"])
def test_tools_and_tool_calls_reach_the_template(kind, marked, tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]}
    row = {
        "messages": [*chat("Rain?"), call, {"role": "tool", "content": "Yes"}],
        "tools": [{"name": "weather"}],
    }
    if kind == "sharegpt":
        turns = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "Yes")]
        row = {
            "conversations": [{"from": a, "value": b} for a, b in turns],
            "tools": json.dumps(row["tools"]),
        }
    path = str(tmp_path / "a.parquet") if kind == "parquet" else None
    if path:
        datasets.Dataset.from_list([row]).to_parquet(path)
    expected = "[tools]weather[user]Rain?<end>[assistant]«weather(Oslo)<end>»[tool]Yes<end>"
    assert marked([row], path=path) == [expected]


def reasoned(*contents, field="reasoning_content"):
    return [
        {**turn, field: f"why {turn['content']}"} if turn["role"] == "assistant" else turn
        for turn in chat(*contents)
    ]


@pytest.mark.parametrize("written", REASONING_NAMES)
@pytest.mark.parametrize("read", REASONING_NAMES)
def test_each_reply_is_learned_once_with_its_reasoning_under_any_name(written, read, marked):
    tokenizer, tally = chat_tokenizer(tiny.THINKING_TEMPLATE.replace("reasoning_content", read)), Tally()
    assert marked([{"messages": reasoned("Hi", "A", "Bye", "B", field=written)}], tokenizer, tally=tally) == [
        "[user]Hi<end>[assistant]A<end>[user]Bye<end>[assistant]«(why B)B<end>»",
        "[user]Hi<end>[assistant]«(why A)A<end>»",
    ]
    assert tally.counts == {SPLIT: 1} and not tally.left_out


def test_reasoning_in_a_prompt_is_hidden_as_at_inference_and_listed(marked):
    turns, tally = reasoned("Hi", "A", "Bye", "B"), Tally()
    rows = [{"prompt": turns[:3], "completion": turns[3:]}]
    [example] = marked(rows, chat_tokenizer(tiny.THINKING_TEMPLATE), tally=tally)
    assert example.endswith("A<end>[user]Bye<end>[assistant]«(why B)B<end>»")
    assert list(tally.left_out[HIDDEN_IN_PROMPT]) == ["'reasoning_content'"]


def test_what_generation_blocks_keep_from_the_loss_is_listed(marked):
    block = "{% generation %}{{ m.content }}<end>{% endgeneration %}"
    template = tiny.THINKING_TEMPLATE.replace(
        "{{ m.content }}<end>", "{% if m.role == 'user' %}{{ m.content }}{% else %}" + block + "{% endif %}"
    )
    tally = Tally()
    [example] = marked([{"messages": reasoned("Hi", "A")}], chat_tokenizer(template), tally=tally)
    assert example == "[user]Hi[assistant](why A)«A<end>»"
    assert list(tally.left_out[NOT_IN_LOSS]) == ["'reasoning_content'"]


def test_ids_are_listed_and_a_field_that_only_switches_the_template_is_no_loss(marked):
    template = TEMPLATE.replace("{{ m.content }}", "{{ '^' if m.mood == 'very glad' }}{{ m.content }}")
    turns, tally = (
        [{**turn, "id": "m-1", "mood": "very glad"} for turn in chat("Hi", "A", "Bye", "B")],
        Tally(),
    )
    [example] = marked([{"messages": turns}], chat_tokenizer(template), tally=tally)
    assert example == "[user]^Hi<end>[assistant]«^A<end>»[user]^Bye<end>[assistant]«^B<end>»"
    assert {reason: list(names) for reason, names in tally.left_out.items()} == {METADATA: ["'id'"]}


@pytest.mark.parametrize(
    "change",
    [
        ("{% if add_generation_prompt %}[assistant]{% endif %}", "[assistant]"),
        ("{{ m.content }}", "{{ m.content | trim | capitalize }}"),
        ("{{ m.content }}", "{{ m.content | replace(' /quiet', '') }}"),
    ],
)
def test_replies_are_found_under_odd_templates(change, marked):
    rows = [{"messages": chat("Hi /quiet", "Hello", "Bye", "Ciao")}]
    [example] = marked(rows, chat_tokenizer(TEMPLATE.replace(*change)))
    assert re.findall("«(.*?)»", example) == ["Hello<end>", "Ciao<end>"]


def test_a_reply_that_the_prompt_quotes_is_learned_in_its_own_place(marked):
    quoted = "[assistant]Yes<end>"
    assert marked([{"messages": chat(quoted, "Yes")}]) == [f"[user]{quoted}<end>[assistant]«Yes<end>»"]


def test_a_template_without_an_end_token_is_listed(marked):
    tally = Tally()
    marked([{"messages": chat("Hi", "Yes")}], chat_tokenizer(TEMPLATE.replace("<end>", " ")), tally=tally)
    assert tally.counts == {NO_END: 1}


def test_the_work_on_a_chat_is_linear_in_its_turns(marked):
    def work(turns):
        tokenizer = chat_tokenizer()
        with patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
            [example] = marked([{"messages": chat(*["Hi", "Yes"] * turns)}], tokenizer, length=None)
        assert example == "[user]Hi<end>[assistant]«Yes<end>»" * turns
        return sum(len(call.args[0]) for call in render.call_args_list)

    assert work(200) < 4.1 * work(50)


@pytest.mark.parametrize("template", ["", "{{ bos_token }}", "{{ bos_token * 2 }}"])
def test_every_document_opens_with_one_bos(template, tmp_path):
    tokenizer = tiny.bos_tokenizer(template + tiny.TEMPLATE)
    documents = [
        *(Text("", text) for text in ("ab", "<s>ab")),
        *(Completion("", prompt, "b", False) for prompt in ("a", "<s>a")),
        *(
            TokenIds("", [*start, 65, 66, 0], [False] * len(start) + [False, True, True])
            for start in ([], [1, 1])
        ),
        Chat("", chat("a", "b"), None, [1]),
    ]
    tokenized = list(DocumentTokenizer(tokenizer, Tally())(documents))
    assert [tokenizer.decode(each.ids) for each in tokenized] == [
        *["<s>ab<end>"] * 6,
        "<s>[user]a<end>[assistant]b<end>",
    ]
    assert [tokenizer.decode(each.ids[each.mask]) for each in tokenized[2:]] == ["b<end>"] * 5
    openings = make_prompts(tokenizer, 6, 32, seed=0)
    assert (openings[:, 0] == tiny.BOS).all() and (openings[:, 1:] != tiny.BOS).all()


@pytest.mark.parametrize("bos", [None, -1])
def test_windows_hold_each_reply_token_once_after_what_led_to_it(bos):
    ids = np.arange(300)
    mask = (ids > 90) & (ids % 70 > 20)
    parts = list(split_example(Tokenized(ids, mask, "here"), 32, bos))
    assert np.concatenate([part.ids[part.mask] for part in parts]).tolist() == ids[mask].tolist()
    for part in parts:
        assert len(part.ids) == 32 and not part.mask[:16].any() and (np.diff(part.ids[1:]) == 1).all()
        assert part.ids[0] == (bos or part.ids[1] - 1)


def test_a_tokenizer_without_offsets_and_a_chat_that_is_tokenized_in_pieces(marked, monkeypatch):
    rows = [{"messages": chat("Hi", "Hello there", "Bye for now", "Ciao")}]
    expected = "[user]Hi<end>[assistant]«Hello there<end>»[user]Bye for now<end>[assistant]«Ciao<end>»"
    assert marked(rows, ByT5Tokenizer(eos_token="<end>", chat_template=TEMPLATE)) == [expected]
    monkeypatch.setattr("hf_qat.data.tokenizing._CHARACTERS_AT_ONCE", 10)
    assert marked(rows) == [expected]


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("t.function.name", "c.function.arguments | tojson"), ("t.name", "'' + c.function.arguments")],
)
def test_tools_and_arguments_take_the_form_that_the_template_needs(tool, arguments, marked):
    template = (
        "{% for t in tools or [] %}{{ TOOL }}{% endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ ARGUMENTS }}{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    tokenizer = chat_tokenizer(template.replace("TOOL", tool).replace("ARGUMENTS", arguments))
    messages = [*chat("Hi"), {"role": "assistant", "tool_calls": [CALL]}]
    assert marked([{"messages": messages, "tools": [{"name": "weather"}]}], tokenizer) == [
        'weather[user]Hi<end>[assistant]«weather{"city": "Oslo"}<end>»'
    ]


def test_a_tools_result_inside_a_reply_has_no_loss(marked):
    template = (
        "{% for m in messages %}{% if m.role != 'tool' %}[{{ m.role }}]"
        "{% set after = loop.nextitem %}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
        "({{ c.function.arguments.city }}){{ after.content if after }}{% endfor %}{{ m.content }}<end>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    reply = {"role": "assistant", "content": "So", "tool_calls": [CALL]}
    messages = [*chat("Hi"), reply, {"role": "tool", "content": "Rain"}]
    assert marked([{"messages": messages}], chat_tokenizer(template)) == [
        "[user]Hi<end>[assistant]«weather(Oslo)»Rain«So<end>»"
    ]
