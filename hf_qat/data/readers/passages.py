"""Cuts running text into passages, the documents of a text file."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

# A paragraph's end, a line's, a word's.
_BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n", r"\n", r"\S(?= )")]
_LONGEST = 8
"""How far a passage runs on to reach a break, in its usual sizes."""
_MOST_TRIMMED = 1 << 16


def trimmed(chunks: Iterable[str]) -> Iterator[str]:
    """Yields the text with one line break at its end, in place of however many an editor left."""
    blank = ""
    for chunk in chunks:
        text = blank + chunk
        end = max(len(text.rstrip()), len(text) - _MOST_TRIMMED)
        yield text[:end]
        blank = text[end:]
    yield "\n"


def passages(chunks: Iterable[str], characters: int) -> Iterator[str]:
    """Cuts text into passages of about `characters`, losing nothing, and regardless of where chunks end."""
    text, reach, used = "", _LONGEST * characters, len(_BREAKS)
    for chunk in chain(chunks, [None]):
        text, start = text + (chunk or ""), 0
        while len(text) - start > (0 if chunk is None else reach):
            # The end of the text is as good a break as the last one, so a final paragraph stays whole.
            breaks = _BREAKS if len(text) - start > reach else _BREAKS[: used + 1]
            end = start + reach
            for strength, pattern in enumerate(breaks):
                if match := pattern.search(text, start + characters - 1, end):
                    end, used = match.end(), strength
                    break
            yield text[start:end]
            start = end
        text = text[start:]
