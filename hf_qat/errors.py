"""The error raised for input that a user can correct."""

import re

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class QATError(ValueError):
    """A refusal, in one line that names the cause and the fix. The command line prints it as it is."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class GateMissed(QATError):
    """The run has finished, and its model is not as good as was required."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def printable(text: str, keep: str = "") -> str:
    """Spells out control characters but for those in `keep`, so that a name cannot steer a terminal."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
