"""Turns bytes into text. Unicode and Western Windows-1252 need no flag; other code pages are not guessed."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import IO

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from hf_qat.data.tally import Tally
from hf_qat.errors import QATError
from hf_qat.log import logger

_CHUNK_BYTES = 1 << 16
_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_CODE_PAGES = ["cp874", "cp932", "cp949", "cp950", "gb18030", *(f"cp{page}" for page in range(1250, 1258))]
_NEAR_ACCENTS = re.compile(rb"[ -~]{0,40}[\x80-\xff]+[ -~]{0,40}")
# The detector cannot tell code pages apart by a few words. Western accents stand alone or in lower-case
# pairs, unlike the bytes of Korean; and these letters are what Turkish and Polish turn into.
_WESTERN = re.compile(r"(?<![^\0-\x7f])([^\0-\x7f]|[à-ÿ]{2})(?![^\0-\x7f])")
_NOT_WESTERN = re.compile(r"[ðýþÐÝÞ]|[¹³¾][a-z]")


def decoded(stream: IO[bytes], name: str, encoding: str | None, tally: Tally) -> Iterator[str]:
    """In chunks, with `\\n` for every kind of line end. `encoding` is for files that are not Unicode."""
    chunks = iter(partial(stream.read, _CHUNK_BYTES), b"")
    newlines, decoder, line = io.IncrementalNewlineDecoder(None, translate=True), None, 1
    for chunk in chain(chunks, [b""]):
        # ASCII says nothing of the encoding, and the first other byte may be far into the file.
        if decoder is None and (not chunk.isascii() or b"\0" in chunk):
            chunk += next(chunks, b"")
            encoding = _encoding_of(chunk, name, encoding)
            decoder = codecs.getincrementaldecoder(encoding)()
            tally.found(name, encoding)
        try:
            text = decoder.decode(chunk, not chunk) if decoder else chunk.decode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(str(encoding), "ignore").count("\n")
            raise QATError(
                f"{name}, line {line} is not valid {encoding}: correct that line, or save the file as UTF-8."
            ) from error
        text = newlines.decode(text, not chunk).replace("\ufeff", "")
        line += text.count("\n")
        if text:
            yield text


def _encoding_of(sample: bytes, name: str, given: str | None) -> str:
    if (marked := identify_sig_or_bom(sample)[0]) in ("utf_8", "utf_16", "utf_32"):
        return str(marked).replace("_", "-")
    if sample.count(0) > len(sample) // 100:
        if wide := given or getattr(from_bytes(sample, cp_isolation=_WIDE).best(), "encoding", None):
            return wide
        raise QATError(f"{name} is not text: give a text, JSON, CSV or Parquet file, or pass --encoding.")
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    broken = len(text) - len(text.encode(errors="ignore").decode())
    # A few broken bytes do not make UTF-8 something else. They are reported with their line.
    if broken <= len(text) - len(text.encode("ascii", "ignore")) - broken and not sample[:-1].isascii():
        return "utf-8"
    if given or sample.isascii():
        return given or "utf-8"

    telling = b"\n".join(match[0] for match in islice(_NEAR_ACCENTS.finditer(sample), 200))
    matches = from_bytes(telling, cp_isolation=_CODE_PAGES, preemptive_behaviour=False)
    western = telling.decode("cp1252", "replace")
    is_likely = any("cp1252" in m.could_be_from_charset and m.chaos < matches[0].chaos + 0.1 for m in matches)
    if is_likely and len(_WESTERN.findall(western)) > 8 * len(_NOT_WESTERN.findall(western)):
        logger.warning(
            "%s is not UTF-8, so it is read as cp1252. If it is not Western, pass --encoding.", name
        )
        return "cp1252"
    likely = " or ".join(match.encoding for match in islice(matches, 3)) or "cp1252 or cp949"
    raise QATError(f"{name} is not UTF-8: pass --encoding with its encoding, which may be {likely}.")
