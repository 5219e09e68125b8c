"""YAML configs as people type them."""

import json

import pytest

from hf_qat.errors import QATError
from hf_qat.recipe import parse_settings

BASE = "model_name_or_path: m\noutput_dir: o\n"
CLEAN = (
    BASE
    + "train_file: données/été.txt\nlearning_rate: 0.00001\n"
    + "symmetric: false\noverrides:\n  mlp:\n    bits: 8\n"
)


@pytest.fixture
def given(tmp_path):
    def parse(content, *flags, **defaults):
        (tmp_path / "a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_settings(["--config", str(tmp_path / "a.yaml"), *flags], **defaults).given

    return parse


VARIANTS = {
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "1e-5": CLEAN.replace("0.00001", "1e-5"),
    "quoted": CLEAN.replace("0.00001", "'1E-05'").replace("false", '"No"'),
    "off": CLEAN.replace("false", "OFF"),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t"),
    "keys as flags": CLEAN.replace("learning_rate", "--Learning-Rate "),
    "no value": CLEAN + "teacher:\nbits: null\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_config_however_it_is_saved(variant, given):
    assert given(VARIANTS[variant]) == {
        "model_name_or_path": "m",
        "output_dir": "o",
        "train_file": ["données/été.txt"],
        "learning_rate": 1e-5,
        "symmetric": False,
        "overrides": {"mlp": {"bits": 8}},
    }


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("save_strategy: no", "no"),
        ("bf16: yes", True),
        ("run_name: 1.10", "1.10"),
        ("seed: 010", 10),
        ("train_tokens: 1.5e6", 1_500_000),
        ("train_tokens: 16_384", 16384),
        ("group_size: Auto", "auto"),
        ("modules_to_not_convert: lm_head", ["lm_head"]),
        ("modules_to_not_convert: [0, --bits]", ["0", "--bits"]),
        *[
            (f"train_file: {written}", [path])
            for path in (r"C:\new\text.txt", r"data\train.txt", r"\\server\Users\a.txt")
            for written in (path, f"'{path}'", f'"{path}"', json.dumps(path))
        ],
        (r'train_file: ["C:\new.txt", "data\train.txt"]', [r"C:\new.txt", r"data\train.txt"]),
        ('eval_file:\n  - "C:\\new.txt"\n  - "data\\test.txt"', [r"C:\new.txt", r"data\test.txt"]),
    ],
)
def test_values_mean_what_was_typed(line, value, given):
    assert given(BASE + line)[line.partition(":")[0]] == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bits: 4\nbits: 8", "line 4 sets bits a second time"),
        ("bits: [4, 8]", "line 3 gives bits a list"),
        ("learning_rate: 0,001", "line 3, argument --learning_rate"),
        ("train_tokens: 16.384", "line 3, .* is not a whole number"),
        ("train_file: \u201ca.txt\u201d", "line 3 has curly quotation marks"),
        ("bits:4", "not valid YAML on line 3"),
        ("run_name: !!python/object/apply:os.getcwd []", "line 3 has the tag"),
    ],
)
def test_a_bad_line_is_named(line, message, given):
    with pytest.raises(QATError, match=message):
        given(BASE + line)


@pytest.mark.parametrize(("encoding", "path"), [("cp949", "자료/학습.txt"), ("cp1250", "első.txt")])
def test_a_config_in_a_code_page_asks_for_its_encoding(encoding, path, given):
    text = f"{BASE}train_file: {path}\n"
    with pytest.raises(QATError, match=r"a\.yaml, line 3 .* --encoding"):
        given(text.encode(encoding))
    for content in text.encode(encoding), text:
        assert given(content, "--encoding", encoding)["train_file"] == [path]


@pytest.mark.parametrize(
    ("lines", "flags", "expected"),
    [
        ("dataset_name: d\ndataset_split: test", ["--train_file", "f"], {"train_file": ["f"]}),
        ("train_file: f", ["--dataset_name", "d"], {"dataset_name": "d"}),
        ("dataset_name: d", ["--dataset_split", "test"], {"dataset_name": "d", "dataset_split": "test"}),
        ("train_tokens: 512", ["--max_minutes", "5"], {"max_minutes": 5}),
        ("max_minutes: 5", ["--train_tokens", "512"], {"train_tokens": 512}),
    ],
)
def test_a_flag_displaces_the_configs_alternative(lines, flags, expected, given):
    assert given(BASE + lines, *flags) == {"model_name_or_path": "m", "output_dir": "o", **expected}


def test_a_config_displaces_a_scripts_alternative_but_not_its_own(given):
    assert "train_tokens" not in given(BASE + "max_minutes: 5", train_tokens=512)
    with pytest.raises(QATError, match="keep one"):
        given(BASE + "max_minutes: 5\ntrain_tokens: 512")
