"""Every column of every row is used, listed as left out or, in a fine-tune, refused by name."""

import csv
import json
import re
import shlex
from unittest.mock import patch

import datasets
import pytest

from hf_qat.data.documents import read_dataset, read_file, read_files
from hf_qat.data.examples import Chat, Completion, Text
from hf_qat.data.readers.metadata import is_metadata
from hf_qat.data.readers.reading import Reading
from hf_qat.errors import QATError
from tests.data.samples import chat, write

PAIR = {"instruction": "Name a fruit.", "output": "A pear."}
CHAT = {"messages": chat("Name a fruit.", "A pear.")}
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"name": "weather"}]
PICTURE = {"type": "image_url", "image_url": {"url": "a.png"}}


@pytest.fixture
def read(tmp_path):
    """The documents of a fine-tune, and what is said of them."""

    def read(rows, kind="jsonl", learns=True, **flags):
        path = tmp_path / f"a.{kind}"
        if kind == "csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
                writer.writeheader()
                for row in rows:
                    writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
        else:
            write(path, rows)
        documents = read_file(str(path), Reading(**flags), learns=learns)
        return list(documents), "\n".join(documents.tally.events())

    return read


@pytest.mark.parametrize("answer", ["4", "0", "2.50", "false"])
@pytest.mark.parametrize(
    "form", ['{"question": "Why?", "answer": %s}', '[{"question": "Why?", "answer": %s}]']
)
def test_an_answer_is_learned_as_the_file_has_it(form, answer, read):
    [document], said = read(form % answer)
    assert (document.prompt, document.completion, said) == ("Why?", answer, "")


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Sum up.", "context": "It rained.", "response": "Rain."}, "Sum up.\n\nIt rained."),
        ({"question": "Why?", "context": ["One.", "Two."], "answer": "Rain."}, "One.\n\nTwo.\n\nWhy?"),
        ({"input": "Why?", "output": "Rain."}, "Why?"),
    ],
)
def test_context_joins_the_prompt(row, prompt, read):
    assert read([row])[0][0][1:3] == (prompt, "Rain.")


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (PAIR, {}),
        (CHAT, {}),
        ({"prompt": "Name a fruit.", "completion": "A pear."}, {}),
        ({"q": "Name a fruit.", "r": "A pear."}, {"prompt_column": ["q"], "completion_column": "r"}),
    ],
)
def test_the_columns_of_a_chat_reach_every_kind_of_row(row, flags, kind, read):
    more = {
        "System": "Be brief.",
        "history": [["Hi", "Hello"]],
        "thinking": "Pears are fruit.",
        "tools": TOOLS,
    }
    [document], said = read([row | more | {"chat_template_kwargs": {"enable_thinking": True}}], kind, **flags)
    expected = [SYSTEM, *chat("Hi", "Hello", "Name a fruit.", "A pear.")]
    expected[-1]["reasoning_content"] = "Pears are fruit."
    assert document[1:5] == (expected, TOOLS, [2, 4], {"enable_thinking": True}) and not said
    assert set(document.columns.values()) == {"history", "thinking", "tools", "chat_template_kwargs"}
    assert row is CHAT or document.plain.prompt == "Be brief.\n\nName a fruit."


def test_each_row_is_read_by_its_own_columns(read):
    documents, _ = read([PAIR] * 64 + [PAIR | {"input": "It is green."}, CHAT, {"text": "Hi."}])
    assert documents[64].prompt == "Name a fruit.\n\nIt is green."
    assert [type(each) for each in documents[63:]] == [Completion, Completion, Chat, Text]


LOST = {
    "notes": PAIR | {"notes": "Said with a smile."},
    "source": PAIR | {"source": "This is what the text was first written from."},
    "extra": CHAT | {"extra": {"id": 3, "why": ["It is in season."]}},
    "context": CHAT | {"context": "An orchard."},
    "system": {"messages": [SYSTEM, *CHAT["messages"]], "system": "Be long."},
    "history": PAIR | {"history": "They met before."},
    "tools": PAIR | {"tools": "a hammer"},
    "rejected": CHAT | {"chosen": CHAT["messages"], "rejected": chat("Name a fruit.", "A brick.")},
    "text": PAIR | {"text": "Something else."},
    "answer": {"text": "Two and two.", "answer": 4},
    "images": CHAT | {"images": ["a.png"]},
    "image_url": {"messages": chat([PICTURE, {"type": "text", "text": "What is it?"}], "A pear.")},
    "labels": {"text": "Hi there.", "input_ids": [1, 2], "labels": [-100, 2]},
    "option_b": PAIR | {"option_b": "plum"},
    "mask": {"messages": [*chat("Hi"), {"role": "assistant", "content": "Yo", "mask": 1}]},
    "my notes": PAIR | {"my notes": "梨は秋の果物です"},
}


@pytest.mark.parametrize("name", LOST)
def test_a_fine_tune_refuses_what_it_would_lose_with_a_flag_that_works(name, read):
    rows = [PAIR] * 69 + [LOST[name]]
    with pytest.raises(QATError, match=rf"a\.jsonl, line 70 has .*'{name}'") as refusal:
        read(rows)
    ignored = shlex.split(re.search("--ignore_columns (.*) to do without", str(refusal.value))[1])
    documents, said = read(rows, ignore_columns=ignored)
    assert len(documents) == 70 and f"by --ignore_columns: '{name}'" in said
    assert name != "system" or documents[-1].messages[0] == SYSTEM
    listed, said = read(rows, learns=False)
    assert (listed == documents or name == "mask") and re.search(f"no place.*'{name}'.*line 70", said)


def test_a_number_beside_nothing_but_questions_may_be_their_answer(read):
    with pytest.raises(QATError, match=r"the column 'Antwort'.*--completion_column"):
        read([{"id": 1, "Frage": "Zwei und zwei?", "Antwort": 4}])
    assert "metadata: 'stars'" in read([{"review": "Fine.", "stars": 4}])[1]


def test_single_words_are_text_where_they_differ_from_row_to_row(read):
    cities = ["Oslo", "Rome", "Bern", "Riga", "Lima", "Kyiv"]
    rows = [{"text": "It is", "mood": "calm", "author": city} for city in cities]
    assert "metadata: 'mood', 'author'" in read(rows)[1]
    with pytest.raises(QATError, match="line 1 has the column 'capital'"):
        read([{"text": "It is", "capital": city} for city in cities])
    assert "repeating" in read([{"text": f"It is {city}.", "capital": city} for city in cities])[1]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("name", ["label", "kto_tag"])
def test_a_reply_that_is_labelled_bad_is_not_learned_unasked(name, kind, read):
    rows = [PAIR | {name: True}, PAIR | {name: False}]
    with pytest.raises(QATError, match=rf"line \d has '{name}' set to .*--ignore_columns {name} to learn"):
        read(rows, kind)
    assert len(read(rows, kind, ignore_columns=[name])[0]) == len(read(rows, kind, learns=False)[0]) == 2


@pytest.mark.parametrize(
    ("name", "no", "yes"),
    [("weight", "0", 1.0), ("loss", False, True), ("train", False, True), ("masked", True, False)],
)
def test_a_reply_that_is_marked_as_not_to_be_learned_is_masked(name, no, yes, read):
    messages = chat("Hi", "Go away", "Hi?", "Hello")
    messages[1][name], messages[3][name] = no, yes
    assert read([{"messages": messages}])[0][0].replies == [3]
    assert read([{"messages": messages}], ignore_columns=[name])[0][0].replies == [1, 3]


def test_json_in_a_reply_or_a_tools_result_is_kept_whole(read):
    for reply in '[{"from": "Oslo", "to": "Rome"}]', '[{"value": 3, "unit": "kg"}]':
        assert read([PAIR | {"output": reply}])[0][0].completion == reply
    result = {"value": 3, "unit": "kg"}
    [document], _ = read(
        [{"messages": [*chat("Hi"), {"role": "tool", "content": result}], "functions": TOOLS}]
    )
    assert json.loads(document.messages[1]["content"]) == result and document.tools == TOOLS
    with pytest.raises(QATError, match="content is not text"):
        read([{"messages": chat("Hi", result)}])


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Who won?", "answer": ["Jo", "Al"]},
        {"text": "Who won?", "instruction": "Ask.", "output": {"to": "Jo"}},
        {"text": "Who won?", "instruction": "Ask.", "output": ""},
    ],
)
def test_without_replies_of_text_only_a_fine_tune_is_refused(row, read):
    assert [each.text for each in read([row] * 2, learns=False)[0]] == ["Who won?"] * 2
    with pytest.raises(QATError, match="line 1"):
        read([row] * 2)


METADATA = {
    "id": 7,
    "prompt_id": "9f2c 11",
    "source": "The Daily Pear, morning edition",
    "URL": "https://example.org/a",
    "createdAt": "3 May 2024, 10:15",
    "when": "Mon 2024-05-03 10:15 PM",
    "category": "creative writing",
    "tags": ["in season", "fruit"],
    "lang": "en",
    "quality": 0.5,
    "num_tools": 0,
    "verified": True,
    "embedding": [0.1, 0.2],
    "meta": {"note": "Whatever is kept here is about the row."},
}


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_ids_and_metadata_are_listed_and_left_out(kind, read):
    documents, said = read([CHAT | METADATA], kind)
    assert documents[0].messages == CHAT["messages"]
    assert said.startswith(f"Left out as ids or metadata: {', '.join(map(repr, METADATA))}, as in ")
    assert is_metadata("tool_call_id", "call 1") and not is_metadata("source_text", "Pear")


def test_a_column_that_only_repeats_needs_no_flag(read):
    def rendered(number, extra=""):
        row = {"instruction": f"Double {number}.", "output": str(2 * number) if number else ""}
        return row | {
            "text": f"Do task 2.\n### Task:\n{row['instruction']}{extra}\n### Reply:\n{row['output']}"
        }

    documents, said = read([*map(rendered, range(30)), CHAT | {"prompt": "name a  fruit."}])
    assert documents[0].completion == "2" and re.search("what is used: 'text', .*; 'prompt', .*line 31", said)
    with pytest.raises(QATError, match="the column 'text'"):
        read([rendered(number, f" Think of {word}.") for number, word in enumerate("fjmqvwxz")])


def test_naming_columns_leaves_the_others_out_on_purpose(read):
    documents, said = read([LOST["notes"]], text_column="output")
    assert documents[0].text == "A pear." and "other columns are named: 'instruction', 'notes'" in said


def test_fields_and_roles_are_ignored_and_a_name_that_is_nowhere_is_said(read):
    messages = [{"role": "developer", "content": "Hush."}, *chat("Hi", "Hello")]
    messages[-1] |= {"mood": "very glad"}
    row = {"messages": messages, "reasoning": "Greet back.", "user": "Jo Smith"}
    names = ["Mood", "developer", "reasoning_content", "user", "nots"]
    [document], said = read([row], ignore_columns=names)
    assert document.messages == chat("Hi", "Hello") and document.replies == [1]
    assert "--ignore_columns names 'nots', which" in said


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
def test_a_mask_beside_ids_is_used(name, read):
    row = {"input_ids": [5, 6, 7, 8], name: [0, 1, 1, 1], "labels": [5, 6, -100, 8]}
    assert read([row])[0][0].mask == [False, True, False, True]


def test_the_object_that_wraps_the_rows_may_hold_what_they_share(read):
    [document], said = read(
        json.dumps({"version": 2, "system": "Be brief.", "context": "Fall.", "data": [PAIR]})
    )
    assert document.messages[1]["content"] == "Name a fruit.\n\nFall."
    assert document.messages[0] == SYSTEM and "metadata: 'version'" in said
    assert "a chat: 'rules'" in read(json.dumps({"rules": "Be fair.", "data": [PAIR]}))[1]


def test_several_files_each_have_their_own_kind_and_columns(tmp_path):
    datasets.Dataset.from_list([PAIR]).save_to_disk(tmp_path / "saved")
    files = {"a.jsonl": [CHAT], "b.csv": "q;r\nWhy?;So.\n", "c.txt": "Words.", "d.jsonl": [LOST["notes"]]}
    paths = [str(tmp_path / "saved"), *(write(tmp_path / name, each) for name, each in files.items())]
    reading = Reading(prompt_column=["q"], completion_column="r")
    documents = read_files([*paths[:-1], str(tmp_path / "a.*")], reading, learns=True)
    assert [type(each) for each in documents] == [Completion, Chat, Completion, Text]
    assert documents.fingerprint() != read_files(paths[1:-1], reading).fingerprint()
    with pytest.raises(QATError, match=r"d\.jsonl, line 1 has the column 'notes'"):
        list(read_files(paths, reading, learns=True))
    with pytest.raises(QATError, match="has no prompt in 'q'"):
        list(read_files(paths[:2], reading))


@pytest.mark.parametrize("streaming", [False, True])
def test_every_row_of_a_data_set_is_checked(streaming, tmp_path):
    write(tmp_path / "set/README.md", "---\nlicense: mit\n---\n")
    write(tmp_path / "set/train.jsonl", [PAIR] * 99 + [LOST["notes"]])
    documents = read_dataset(str(tmp_path / "set"), None, "train", streaming=streaming, learns=True)
    with pytest.raises(QATError, match=r"row \d+ has the column 'notes'"):
        list(documents.shuffled(0, tmp_path))


def test_a_file_to_score_need_not_have_the_columns_named_for_training(tmp_path):
    reading = Reading(prompt_column=["q"], completion_column="r", ignore_columns=["notes"])
    documents = read_file(write(tmp_path / "a.jsonl", [CHAT]), reading, shares_flags=True)
    assert [each.messages for each in documents] == [CHAT["messages"]] and not documents.tally.events()


def test_only_a_loss_is_logged_as_a_warning(tmp_path):
    documents = read_file(write(tmp_path / "a.jsonl", [LOST["notes"] | {"id": 1}]))
    list(documents)
    with patch("hf_qat.data.tally.logger") as logger:
        documents.tally.log()
    assert "'notes'" in str(logger.warning.mock_calls) and "'id'" not in str(logger.warning.mock_calls)
    assert "'id'" in str(logger.info.mock_calls)
