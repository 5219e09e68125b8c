"""The LibTorch target: its check, its card, and the compiling and trying of its package."""

import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_qat.errors import QATError, first_line
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.integrations.private_names import compile_error, compile_package, compiler_cache, load_package
from hf_qat.kernels.layouts import KERNEL_GROUP_SIZES
from hf_qat.kernels.traceable import LayoutGuard
from hf_qat.layers.plan import TargetDefaults
from hf_qat.log import logger
from hf_qat.serialization.atomic import atomic_folder
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.folder import CARD_NAME
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.record import LocalFolder, read_record
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export, ExportTarget, misread, require_kernels
from hf_qat.targets.decoders import CAUSAL, Decoder, require_decoder
from hf_qat.targets.libtorch.step import Step
from hf_qat.targets.model_folder import copy_side_files, require_replaceable, stop_tokens, warn_of_unused

PACKAGE_NAME = "model.pt2"
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "Gemma", "Gemma2", "Gemma3")
DECODERS = {
    **{f"{name}ForCausalLM": Decoder(CAUSAL) for name in _FAMILIES},
    "GPT2LMHeadModel": Decoder({"add_cross_attention": (False,)}),
}
_EXAMPLE = Path(__file__).with_name("example")
_LARGEST_KL = 0.02
"""Between the package and the traced module. It is not zero, since the two round to bf16 at other values."""
_SECTION = """
{% if is_exported %}
LibTorch reads the package in the folder `libtorch`, which has a C++ example and a card of its own.
{% else %}
LibTorch reads a compiled export, which comes with a C++ example:

```sh
{{ parts.export("libtorch", "libtorch") }}
```
{% endif %}
"""
_SUMMARY = """
model.pt2 is its export for LibTorch, with exactly its codes and scales. It holds machine code
for the kind of processor and system that compiled it, and for that version of torch: load it only if you
trust its source.
"""
_USAGE = """
The example takes the number of tokens to write and the prompt's token ids, and prints the reply's. To build
it against the LibTorch in torch's wheel, in this folder:

```sh
cmake -B build -DLIBTORCH="$(python -c 'import torch; print(torch.__path__[0])')"
cmake --build build
build/generate model.pt2 {{ reply_tokens }} 1 2 3
```
"""


class LibTorch(ExportTarget):
    """A package from `torch.export` and AOTInductor, for CPUs."""

    name = output_name = "libtorch"
    title = "LibTorch"
    grids = (IntegerGrid.name,)
    card = RuntimeCard(name, _SECTION, "for LibTorch", _SUMMARY, _USAGE, [name], "pytorch", is_scored=False)

    def defaults(self, model_type: str | None) -> TargetDefaults:
        return TargetDefaults(embedding_bits=4)

    def bit_widths(self, symmetric: bool) -> tuple[int, ...]:
        return (4, 8)

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        require_decoder(self.title, model, DECODERS)
        super().check(model, schemes, source)
        require_kernels(self, model, schemes, KERNEL_GROUP_SIZES, zeros=False)

    def check_tools(self, model: PreTrainedModel, source: Source | None) -> None:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")  # as Inductor's
        try:
            words = [compiler, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
            subprocess.run(words, input=b"#include <concepts>", check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            raise QATError(
                f"The target 'libtorch' needs a compiler for C++20, and {compiler} is missing or too old: "
                "run `apt install g++` or `xcode-select --install`, or set CXX."
            ) from None
        with torch.device("cpu"):
            LayoutGuard()  # for its refusal of a torch without the kernel
        if source is not None and source.folder is not None:
            stop_tokens(source, model.config)  # for its refusal of a model without a tokenizer

    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        require_replaceable(output, self.name, PACKAGE_NAME in read_record(LocalFolder(output)))
        warn_of_unused(self, model)
        with atomic_folder(output, "--output") as draft:
            step, config = Step(model), model.skeleton.config
            lists = {"cache_row": step.cache_row, "stop_tokens": stop_tokens(model.source, config)}
            lists |= {"context": [config.max_position_embeddings], "vocabulary": [config.vocab_size]}
            metadata = {key: " ".join(map(str, values)) for key, values in lists.items()}
            logger.info("Compiling the package for LibTorch, which takes some minutes.")
            _compile(step, draft / PACKAGE_NAME, metadata)
            _try_package(step, draft / PACKAGE_NAME)
            copy_side_files(model, draft)
            shutil.copytree(_EXAMPLE, draft, dirs_exist_ok=True)
            (draft / CARD_NAME).write_bytes(card(PACKAGE_NAME).encode())

    def open(self, name: str, **options: Any) -> Export | None:
        if Path(name).suffix == ".pt2" or Path(name, PACKAGE_NAME).is_file():
            raise QATError(
                f"{name} is compiled code, and is not run to be scored: give the model that it came from."
            )
        return None


def _compile(step: Step, package: Path, metadata: dict[str, str]) -> None:
    """The package may be published, so it gets no generated source, and none of this machine's paths."""
    options = {"aot_inductor.metadata": metadata, "aot_inductor.enable_line_tables": False}
    with tempfile.TemporaryDirectory(dir=package.parent) as scratch:
        whole = Path(scratch, package.name)
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, of its own code
                compile_package(step.traced(), str(whole), options)
        except compile_error() as error:
            raise QATError(
                f"The package cannot be compiled ({first_line(error)}): set CXX to g++ 11 or later."
            ) from error
        with zipfile.ZipFile(whole) as old, zipfile.ZipFile(package, "w") as new:
            for name in (name for name in old.namelist() if not name.endswith(".cpp")):
                file = Path(old.extract(name, Path(scratch, "parts")))
                if file.suffix == ".so":
                    _blank(file, [Path(torch.__file__).parents[1], Path(compiler_cache())])
                new.write(file, name)


def _blank(library: Path, folders: list[Path]) -> None:
    """Overwrites these folders' names, which the compiler has put into the messages of assertions."""
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for name in (os.fsencode(folder) + b"/" for folder in folders):
            start = 0
            while (start := content.find(name, start)) >= 0:
                content[start : (start := start + len(name))] = b"/" * len(name)


@torch.no_grad()
def _try_package(step: Step, package: Path) -> None:
    """Compares a prompt and one more token. Tracing saw neither an empty cache nor a single token."""
    compiled, past = load_package(str(package)), torch.zeros(0, *step.cache_row)
    for ids in torch.arange(1, 6).split(4):
        (expected, rows), (found, _) = step(ids, past), compiled(ids, past)
        expected, found, past = expected.log_softmax(0), found.log_softmax(0), torch.cat([past, rows])
        if not (expected.exp() * (expected - found)).sum() < _LARGEST_KL:
            raise misread(PACKAGE_NAME)
