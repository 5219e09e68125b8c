"""The error raised for input that a user can correct."""


class QATError(ValueError):
    """Its message is one line that names the cause and the fix; the command line prints it as it is."""


class GateMissed(QATError):
    """The run has finished, and its model is not as good as was required."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
