"""Input past the limits is refused within seconds, by a process whose memory and time are capped."""

import gzip
import multiprocessing
import sys

import psutil
import pytest

from hf_qat.data.readers.limits import NESTING, ROW_CHARACTERS
from hf_qat.errors import QATError
from hf_qat.recipe import parse_settings
from tests.data.samples import texts, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and RLIMIT_AS")
CPU_SECONDS = 20
EXTRA_BYTES = 1 << 30


def refusal(action):
    """The message. A process that passes a cap is killed, or sends a MemoryError."""
    import resource

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def capped():
        memory = psutil.Process().memory_info().vms + EXTRA_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        try:
            action()
        except QATError as error:
            sender.send(str(error)[:1000])

    process = context.Process(target=capped)
    process.start()
    process.join()
    assert process.exitcode == 0 and receiver.poll()
    return receiver.recv()


def endless(opening, repeated):
    """Four gigabytes when unpacked."""
    return gzip.compress(opening) + gzip.compress(repeated * (2**20 // len(repeated))) * 4096


LONG, DEEP = "starts a row of over 32,000,000 characters", "is nested over 64 levels"
FILES = {
    "string.jsonl.gz": (lambda: endless(b'{"text": "a"}\n{"text": "', b"a"), f"line 2 {LONG}"),
    "ids.jsonl.gz": (lambda: endless(b'{"input_ids": [', b"7,"), f"line 1 {LONG}"),
    "objects.json.gz": (lambda: endless(b'{"data": [', b'{"text": "a"},'), f"line 1 {LONG}"),
    "line.csv.gz": (lambda: endless(b"id,text\n1,", b"a"), f"line 2 {LONG}"),
    "quote.csv.gz": (lambda: endless(b'id,text\n1,a\n2,"', b"some more words\n"), f"line 3 {LONG}"),
    "header.csv": (lambda: b"a," * 5_000_000 + b"text\n", "at most 65,536 columns"),
    "cells.csv": (lambda: b"id,text\n" + b"," * 10_000_000, "line 2 has over 65,536 cells"),
    "deepest.jsonl": (lambda: b'{"text": ' + b"[" * 1_000_000, f"line 1 {DEEP}"),
    "deep.jsonl": (lambda: b'{"text": "a", "b": %b}' % (b"[" * NESTING + b"]" * NESTING), f"line 1 {DEEP}"),
    "cell.csv": (lambda: b'id,messages\n1,"[{""role"": ' + b"[" * 100_000 + b'"\n', f"line 2 {DEEP}"),
}
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
CONFIGS = {
    "large": ("# padding\n" * 30_000, "over 256 KiB"),
    "deep": ("a: " + "[" * 17 + "1" + "]" * 17, "over 16 levels"),
    "deepest": ("a: " + "[" * 200_000, "over 16 levels"),
    "aliases": (ALIASES, "over 256 KiB"),
    "cycle": ("a: &a [*a]", "over 16 levels"),
    "digits": ("train_tokens: 1e999999999", "not a whole number"),
}


@pytest.mark.parametrize("name", FILES)
def test_data_past_a_limit(name, tmp_path):
    content, message = FILES[name]
    path = write(tmp_path / name, content())
    assert message in refusal(lambda: texts(path))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_past_a_limit(name, tmp_path):
    content, message = CONFIGS[name]
    path = write(tmp_path / "a.yaml", content)
    assert message in refusal(lambda: parse_settings(["--config", path]))


def test_a_flags_value_has_the_limits_of_a_config():
    assert "over 256 KiB" in refusal(lambda: parse_settings(["--overrides", ALIASES]))


@pytest.mark.parametrize("form", ['{"text": "%s"}', "id,text\n1,%s\n"], ids=["jsonl", "csv"])
def test_a_row_just_within_the_limit_is_read(form, tmp_path):
    text = "a" * (ROW_CHARACTERS - 20)
    assert texts(write(tmp_path / ("a.csv" if "id" in form else "a.jsonl"), form % text)) == [text]
