"""Files as people save them give the tokens of the clean file, or are refused by name."""

import codecs
import csv
import io
import json

import pytest
import torch

from hf_qat.data.documents import read_file
from hf_qat.errors import QATError
from tests.data.samples import chat, jsonl, prepared, texts, write

WESTERN = [
    "Le garçon a mangé une crème brûlée, à côté de la fenêtre.",
    "Die Straße führt über die Brücke; sie ist schön.",
    'She said "hello" and left.\nThen she came back.',
    "El niño comió mañana en el jardín.",
    "A informação não está disponível em São Paulo.",
    "\u201cIt\u2019s fine\u201d \u2013 and it costs 5 €.",
]
KOREAN = [
    "어제는 날씨가 좋아서 공원에 갔습니다.",
    "오늘은 비가 옵니다, 우산을 가져가세요.",
    "Plain text.",
] * 2


def table(rows, delimiter=",", header=("id", "text"), **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [header, *enumerate(rows)]
    )
    return file.getvalue()


FORMATS = {
    "txt": lambda rows: "\n\n".join(rows) + "\n",
    "jsonl": lambda rows: jsonl({"id": 1, "text": row} for row in rows),
    "json": lambda rows: json.dumps([{"text": row} for row in rows], ensure_ascii=False, indent=1) + "\n",
    "csv": table,
    "tsv": lambda rows: table(rows, "\t"),
}
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "empty rows at the end": lambda text: text + "\n  \n\n",
    "no last line break": str.rstrip,
}
TABLES = {
    "semicolons": table(WESTERN, ";"),
    "tabs": table(WESTERN, "\t"),
    "bars": table(WESTERN, "|"),
    "declared separator": "sep=:\n" + table(WESTERN, ":"),
    "all quoted": table(WESTERN, quoting=csv.QUOTE_ALL),
    "title": "Survey of 2024, final\n\n" + table(WESTERN),
    "title as wide as the table": "Survey;\n;\n" + table(WESTERN, ";"),
    "title over unknown names": "Survey of 2024\n" + table(WESTERN, header=("id", "body")),
    "title that is a known name": "Conversations\n" + table(WESTERN),
    "title that holds a known name": "Text, pictures and more\n" + table(WESTERN, ";"),
    "header's case and spaces": table(WESTERN, header=("ID ", " Text ")),
    "unnamed index": table(WESTERN, header=("", "text")),
    "empty rows": table(WESTERN).replace("\n1,", "\n\n,\n1,"),
    "spaces after separators": table(WESTERN)
    .replace("id,", "id, ")
    .replace("0,", "0, ")
    .replace("1,", "1, "),
    "in a Markdown fence": f"```csv\n{table(WESTERN)}```\n",
    "one column in a Markdown fence": "```\ntext\n"
    + "".join('"{}"\n'.format(row.replace('"', '""')) for row in WESTERN)
    + "```\n",
    "header repeated": table(WESTERN).replace("\n3,", "\n\ufeffid,text\n3,"),
}
ROWS = [{"text": text, "score": float("nan")} for text in WESTERN]
JSON = {
    "one line, with NaN": json.dumps(ROWS),
    "a comma after the last row": json.dumps(ROWS, indent=1).replace("\n]", ",\n]"),
    "a comma after each line": jsonl(ROWS).replace("}\n", "},\n"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "indented objects and commas": "".join(f"{json.dumps(row, indent=2)},\n" for row in ROWS),
    "a list that lacks its commas": f"[\n{jsonl(ROWS)}]",
    "commas first": "[" + "\n, ".join(map(json.dumps, ROWS)) + "\n]\n",
    "NaN in a list": json.dumps([row | {"scores": [float("nan"), -float("inf")]} for row in ROWS]),
    "objects on one line": "".join(map(json.dumps, ROWS)),
    "lines, then a list": jsonl(ROWS[:2]) + json.dumps(ROWS[2:], indent=2),
    "a list on each line": jsonl([ROWS[:2], ROWS[2:]]),
    "indented under a key": json.dumps({"version": 1, "data": ROWS}, indent=2),
}


def assert_same_tokens(clean, variant, **flags):
    assert torch.equal(prepared(clean, 16).sequences.tokens, prepared(variant, 16, **flags).sequences.tokens)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_however_it_is_saved(kind, saved, tmp_path):
    text = FORMATS[kind](WESTERN)
    variant = write(tmp_path / f"B. {kind.upper()}", SAVED[saved](text))
    assert_same_tokens(write(tmp_path / f"a.{kind}", text), variant)


@pytest.mark.parametrize("kind", FORMATS)
def test_korean_asks_for_its_encoding(kind, tmp_path):
    text = FORMATS[kind](KOREAN)
    clean, variant = write(tmp_path / f"a.{kind}", text), write(tmp_path / f"b.{kind}", text.encode("cp949"))
    with pytest.raises(QATError, match=rf"b\.{kind}, line \d is not valid utf-8: pass --encoding .*cp949"):
        texts(variant)
    assert_same_tokens(clean, variant, encoding="cp949")
    assert texts(clean, encoding="cp949") == texts(clean)


@pytest.mark.parametrize("variant", TABLES)
def test_tables_as_spreadsheets_save_them(variant, tmp_path):
    assert texts(write(tmp_path / "a.csv", TABLES[variant].encode())) == WESTERN


@pytest.mark.parametrize("variant", JSON)
def test_json_as_people_and_programs_write_it(variant, tmp_path):
    assert texts(write(tmp_path / "a.json", JSON[variant])) == WESTERN


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp949", "The word for Korea is 한국, as everyone in the class knows by now."),
        ("cp949", "She said \u201chello\u201d to all of the people in the room."),
        ("cp932", "昨日は天気が良かったので、公園へ散歩に行きました。"),
        ("gbk", "昨天天气很好所以我们去公园散步了。"),
        ("cp1250", "Az első napon a hűvös erdőben sétáltunk."),
        ("cp1252", "We met at the café."),
        ("cp1251", "Вчера была хорошая погода и мы пошли гулять."),
        ("cp1250", "Wczoraj był piękny dzień, więc poszliśmy się przejść na łąkę."),
        ("cp1254", "Çocuklar bugün d\u0131şar\u0131da oynad\u0131."),
    ],
)
def test_no_code_page_is_guessed(encoding, text, tmp_path):
    text = "Plain words.\n" * 20_000 + text
    path = write(tmp_path / "a.txt", text.encode(encoding))
    with pytest.raises(QATError, match=r"a\.txt, line 20001 .* --encoding"):
        texts(path)
    assert "".join(texts(path, encoding=encoding)) == text


def test_cells_that_look_like_a_header_or_hold_a_stray_nul_are_text(tmp_path):
    rows = ["Answer", "A long line. " * 20 + "\0"]
    assert texts(write(tmp_path / "a.csv", table(rows, header=("id", "body")))) == rows


def test_nan_in_a_text_stays_however_long_the_line(tmp_path):
    rows = ['So "a\\", NaN, ' * 20_000, "NaN"]
    content = json.dumps([{"text": text, "n": [float("nan")]} for text in rows])
    assert texts(write(tmp_path / "a.json", content)) == rows


@pytest.mark.parametrize("form", ["%s", "[%s]"], ids=["lines", "list"])
def test_a_message_whose_content_is_nan_is_empty(form, tmp_path):
    row = json.dumps({"messages": chat("Hi", float("nan"))})
    [document] = read_file(write(tmp_path / "a.json", form % row))
    assert document.messages == chat("Hi", "") and not document.replies


def test_json_may_be_cut_into_chunks_anywhere(tmp_path, monkeypatch):
    row = {"text": 'A "b"\n\U0001f600', "n": [-1.5e-7, -float("inf"), float("nan"), None, False]}
    whole = write(tmp_path / "a.json", json.dumps([row, None, "c", row], indent=1))
    broken = write(tmp_path / "b.json", f"[{json.dumps(row)},\n{{\n'text': 1}},\n{jsonl([row])}]")
    for size in range(1, 60):
        monkeypatch.setattr("hf_qat.data.readers.encoding._CHUNK_BYTES", size)
        found = [(each.text, each.place.split()[-1]) for each in read_file(whole)]
        assert found == [(row["text"], "2"), ("c", "13"), (row["text"], "14")]
        with pytest.raises(QATError, match=r"line 2 is not valid JSON .* on line 3"):
            texts(broken)


def test_a_character_may_lie_across_any_chunk(tmp_path):
    for shift in range(4):
        text = "a" * ((1 << 16) - shift) + "\U0001f600\r\nb"
        assert "".join(texts(write(tmp_path / "a.txt", text))) == text.replace("\r", "")


@pytest.mark.parametrize(
    ("name", "content", "message", "flags", "expected"),
    [
        (
            "a.csv",
            "q,a\nWho?,Me.\n",
            r"--text_column with one of \['q', 'a'\]",
            {"text_column": "A"},
            ["Me."],
        ),
        ("a.csv", "id~text\n1~One, two.\n", "--delimiter", {"delimiter": "~"}, ["One, two."]),
        (
            "a.tsv",
            'id\ttext\n1\t"Hi," I said.\n',
            "--literal_quotes",
            {"literal_quotes": True},
            ['"Hi," I said.'],
        ),
        ("a.csv", "Text,text \nOne,Two\n", "--text_column", {"text_column": "Text (1)"}, ["One"]),
        ("a.csv", "kind,body\ntext,One\n", "line 1 or on line 2", {"text_column": "body"}, ["One"]),
        ("a.txt", "One".encode("utf-16-le"), "NUL.* --encoding", {"encoding": "utf-16-le"}, ["One"]),
        ("a.csv", "body\nOne.\n", "--text_column", {"text_column": "body"}, ["One."]),
        ("a.jsonl", [{"q": "a", "r": "b"}], r"one of \['q', 'r'\]", {"text_column": "r"}, ["b"]),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(name, content, message, flags, expected, tmp_path):
    path = write(tmp_path / name, content)
    with pytest.raises(QATError, match=message):
        texts(path)
    assert texts(path, **flags) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b",}\n{"text": "c"}\n', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n', "a.jsonl, line 2 has no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n', "a.jsonl, line 2 holds .*half of a character"),
        ("a.json", '[\n{"text": "a"},\n{"text":\n"\\ud83d"}]', "a.json, line 3 holds .*half of a character"),
        ("a.json", '[\n{"text": "a"},\n{"text":\nb}]', "a.json, line 3 is not valid JSON .* on line 4"),
        ("a.json", '[{"text": "a"}, {"text": ["b"]}]', "a.json, line 1, row 2 has no text"),
        ("a.json", '[{"n": %s}]' % ("9" * 5000), "a.json, line 1 is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "a.json, line 1 opens a list that is never closed"),
        ("a.jsonl", '{"text": "a"}\n"cut sho', "a.jsonl, line 2 is not valid JSON"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n3,e\n', "a.csv, line 4 has 3 cell"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3 has a stray or unclosed"),
        ("a.txt", "é\nè\n".encode() + b"\xe9\n", "a.txt, line 3 is not valid utf-8"),
        ("a.txt", b"a\nb\0", "a.txt, line 2 holds a NUL"),
        ("a.txt", " \n", "a.txt is empty"),
        ("a.jsonl", [{"role": "user", "content": "Hi"}], "a.jsonl has a message in each row"),
        ("a.xlsx", "", "save it as CSV"),
        ("a.parquet", "PAR1", "a.parquet could not be read"),
        ("a.txt.gz", b"\x1f\x8b\x08\x00", "a.txt.gz cannot be read"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_broken_row_is_reported_with_its_file_and_line(name, content, message, tmp_path):
    with pytest.raises(QATError, match=message):
        prepared(write(tmp_path / name, content))
