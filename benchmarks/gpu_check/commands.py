"""Runs `hf-qat` inside a stage's process."""

import io
from contextlib import redirect_stdout

from hf_qat.cli import main


def hf_qat(*words: object) -> str:
    """What the command prints. The log gets it too."""
    with redirect_stdout(io.StringIO()) as printed:
        main(list(map(str, words)))
    print(printed.getvalue())
    return printed.getvalue()
