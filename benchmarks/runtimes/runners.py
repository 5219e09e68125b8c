"""Runs exports in mlx-lm, onnxruntime-genai and the C++ example. Each runtime is imported when it is used."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_qat.integrations.private_names import load_package

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class MLX:
    def __init__(self, folder: Path, in_fp32: bool = False) -> None:
        import mlx.core as mx
        import mlx_lm

        self.model = mlx_lm.load(str(folder))[0]
        if in_fp32:
            self.model.set_dtype(mx.float32)

    def logits(self, parts: Sequence[Sequence[int]]) -> Tensor:
        """For every token. The parts of one sequence go in one after another, through the KV cache."""
        import mlx.core as mx
        from mlx_lm.models.cache import make_prompt_cache

        cache = make_prompt_cache(self.model)
        found = [self.model(mx.array([part]), cache=cache)[0].astype(mx.float32) for part in parts]
        return torch.from_numpy(np.concatenate(found))

    def greedy(self, prompt: Sequence[int]) -> Iterator[int]:
        import mlx.core as mx
        from mlx_lm.generate import generate_step

        return (token for token, _ in generate_step(mx.array(prompt), self.model, max_tokens=-1))


class ONNX:
    def __init__(self, folder: Path) -> None:
        import onnxruntime_genai as og

        config = og.Config(str(folder))
        threads = {"intra_op_num_threads": torch.get_num_threads()}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
        self.model = og.Model(config)

    def logits(self, parts: Sequence[Sequence[int]]) -> Tensor:
        generator, found = self._generator(sum(map(len, parts)) + 1), []
        for part in parts:
            generator.append_tokens(part)
            found.append(generator.get_output("logits")[0].copy())
        return torch.from_numpy(np.concatenate(found))

    def greedy(self, prompt: Sequence[int], most: int = 256, stops: bool = True) -> Iterator[int]:
        generator = self._generator(len(prompt) + most, min_length=0 if stops else len(prompt) + most)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def _generator(self, length: int, **search: int) -> Any:
        import onnxruntime_genai as og

        options = og.GeneratorParams(self.model)
        options.set_search_options(max_length=length, do_sample=False, **search)
        return og.Generator(self.model, options)


class LibTorch:
    """The package, loaded in Python."""

    def __init__(self, folder: Path) -> None:
        self.package = load_package(str(folder / "model.pt2"))

    def logits(self, parts: Sequence[Sequence[int]]) -> Tensor:
        """For the last token of each part."""
        row = map(int, self.package.get_metadata()["cache_row"].split())
        cache, cached, found = torch.empty(sum(map(len, parts)), *row), 0, []
        for part in parts:
            logits, rows = self.package(torch.tensor(part), cache[:cached])
            cache[cached : (cached := cached + len(part))] = rows
            found.append(logits)
        return torch.stack(found)


def keep_inputs_in_fp32(folder: Path) -> None:
    """Edits an ONNX graph, so that its products no longer round their inputs to 8 bits."""
    import onnx

    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    onnx.save(model, folder / "model.onnx")


def build_example(folder: Path, build: Path) -> Path:
    """Builds the C++ example of a LibTorch export, as its card says."""
    cmake = [sys.executable, "-m", "cmake"]
    prefix = f"-DLIBTORCH={torch.__path__[0]}"
    for words in ["-S", str(folder), "-B", str(build), prefix], ["--build", str(build)]:
        subprocess.run([*cmake, *words], check=True, stdout=subprocess.DEVNULL)
    return build / "generate"


def run_example(program: Path, folder: Path, prompt: Sequence[int], most: int) -> tuple[list[int], float]:
    """The reply's tokens, and the seconds that they took."""
    words = [program, folder / "model.pt2", most, *prompt]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return list(map(int, done.stdout.split())), float(done.stderr.split()[-2])
