"""Turns bytes into text, strictly: as UTF-8, unless a byte order mark or `--encoding` says otherwise."""

import codecs
import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import IO

from hf_qat.errors import QATError

Opener = Callable[[], AbstractContextManager[IO[bytes]]]
_CHUNK_BYTES = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}


def encoding_of(open_file: Opener, name: str, given: str | None) -> str:
    """A file's encoding. The `given` one serves all of a run's files, so it spares Unicode ones."""
    with open_file() as stream:
        start = stream.read(4)
    for encoding, marks in _MARKS.items():
        if start.startswith(marks):
            return encoding
    if given:
        try:
            deque(decoded(open_file, name, "utf-8"), maxlen=0)
        except QATError:
            return given
    return "utf-8"


def decoded(open_file: Opener, name: str, encoding: str) -> Iterator[str]:
    """Yields a file's text in chunks, with `\\n` for every kind of line end."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    with open_file() as stream:
        for index, chunk in enumerate(chain(iter(partial(stream.read, _CHUNK_BYTES), b""), [b""])):
            try:
                text = decoder.decode(chunk, not chunk)
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    before = error.object[: error.start].decode(encoding, "ignore")
                    line += len(f"{before}.".splitlines()) - 1
                raise QATError(
                    f"{name}, line {line} is not valid {encoding}: pass --encoding with the file's encoding, "
                    "such as cp1252 or cp949, or save it as UTF-8."
                ) from error
            # UTF-16 without its mark is often valid UTF-8. Scraped text may have a stray NUL.
            if not index and text.count("\0") > len(text) // 100:
                line += text.count("\n", 0, text.index("\0"))
                raise QATError(
                    f"{name}, line {line} holds a NUL, which is not text: pass --encoding if the file is "
                    "utf-16-le or the like, or remove the NUL."
                )
            line += text.count("\n")
            # Files that were joined end to end have a byte order mark in the middle.
            if text := text.replace("\ufeff", ""):
                yield text
