"""The subcommands of `hf-qat`. Each module has a `main` that takes the words after its name."""

import argparse
from typing import NoReturn

from hf_qat.errors import QATError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QATError(f"{message}: see `{self.prog} --help`.")
