import json
from itertools import groupby

import datasets
import pytest

from hf_qat.data.cache import Rows
from hf_qat.data.documents import read_file
from hf_qat.data.tally import Tally
from hf_qat.data.tokenizing import CUT, NO_REPLY, NOTHING_LEFT, TOOLS_IGNORED, DocumentTokenizer
from hf_qat.errors import QATError
from tests import tiny
from tests.data.samples import TEMPLATE, chat, chat_tokenizer, prepared, write

TWO_TURNS = "[user]Hi<end>[assistant]«Hello<end>»[user]Bye<end>[assistant]«Ciao<end>»"
CALL = {"name": "weather", "arguments": json.dumps({"city": "Oslo"})}


@pytest.fixture
def marked(tmp_path):
    """Each row as it is tokenized, with what is learned in «»."""

    def read(rows, tokenizer=None, length=128, tally=None, path=None):
        tokenizer = tokenizer or chat_tokenizer()
        documents = read_file(path or write(tmp_path / "a.jsonl", rows))
        results = []
        for ids, mask in DocumentTokenizer(tokenizer, tally or Tally(), length)(documents):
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


def test_end_tokens_are_learned_and_padding_is_not_though_pad_is_end(tmp_path):
    tokenizer = chat_tokenizer()
    path = write(tmp_path / "a.jsonl", [{"messages": chat("Hi", "x" * size)} for size in range(1, 21)])
    made = prepared(path, 64, tokenizer=tokenizer, masks=True)
    assert made.training.tokens < 64 * made.training.rows
    rows = Rows(made.tokens, made.mask)
    labels = [
        label for index in range(len(rows)) for label in rows[index]["labels"].tolist() if label != -100
    ]
    assert sorted(tokenizer.decode(labels).split("<end>")) == ["x" * size for size in range(21)]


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


def test_a_template_that_lacks_tools_is_reported_and_none_is_refused(marked):
    rows, tally = [{"messages": chat("Hi", "Hello"), "tools": [{"name": "weather"}]}], Tally()
    marked(rows, chat_tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}"), tally=tally)
    assert tally.counts == {TOOLS_IGNORED: 1}
    with pytest.raises(QATError, match="line 1 is a chat, and the model has no chat template"):
        marked(rows, tiny.tokenizer())
