"""The subcommands of `hf-qat`. Each module has a `main` that takes the words after its name."""

import argparse
from pathlib import Path
from typing import NoReturn

from transformers.hf_argparser import string_to_bool

from hf_qat.errors import QATError
from hf_qat.serialization.source import Source

SOURCE_FLAGS = ("model_revision", "subfolder", "trust_remote_code", "attn_implementation")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QATError(f"{message}: see `{self.prog} --help`.")

    def add_source_flags(self) -> None:
        self.add_argument("--model_revision", help="a branch, tag or commit of a model on the Hub")
        self.add_argument("--subfolder", help="the folder within the model's that holds it")
        truth = {"type": string_to_bool, "nargs": "?", "const": True, "default": False, "metavar": "BOOL"}
        self.add_argument("--trust_remote_code", **truth, help="run the code that comes with the model")
        self.add_argument("--attn_implementation", help="such as eager or sdpa")


def open_sources(arguments: argparse.Namespace, reference: str | None = None) -> tuple[Source, Source | None]:
    """The model and its reference. A revision or subfolder that the model cannot have is the reference's."""
    own = {"revision": arguments.model_revision, "subfolder": arguments.subfolder}
    theirs, folder = {}, Path(arguments.model)
    if folder.is_dir():
        theirs["revision"] = own.pop("revision")
        if theirs["revision"] not in (None, "main") and (reference is None or Path(reference).is_dir()):
            raise QATError(f"{folder} is a folder, which has no revisions: drop --model_revision.")
        if reference is not None and not (folder / (arguments.subfolder or "")).is_dir():
            theirs["subfolder"] = own.pop("subfolder")
    how = {
        "trust_remote_code": arguments.trust_remote_code,
        "attn_implementation": arguments.attn_implementation,
    }
    source = Source.open(arguments.model, **own, **how)
    return source, None if reference is None else source.beside(reference, **theirs)
