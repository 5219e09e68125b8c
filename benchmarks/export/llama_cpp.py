"""Runs llama.cpp's programs, which must be on the PATH. The export's tests use this too."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

MIXED_TEXT = (
    "Café naïve über señor, Ångström's ŁÓDŹ. I'LL say it's 1234567.89, or 3½ ÷ 10²!\n\n"
    "안녕하세요, 세계. 日本語のテキスト。 Привет 🙂👩‍💻🇰🇷\r\n"
    "def areaOf(r):\n\tif r <= 0:   return  None  # a/b\\n\n        return 3.14 * r**2\n    42  7 \n"
)
# A build with BLAS expands the weights for 32 tokens or more, which would hide the activations' rounding.
INTEGER_KERNELS = ["-ub", 16]


def run(program: str, *arguments: object) -> str:
    """What the program printed, then its log."""
    command = [f"llama-{program}", *map(str, arguments)]
    env = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}  # for a build with BLAS
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace", env=env
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return f"{done.stdout}\n\0{done.stderr}"


def threads() -> list[object]:
    return ["-t", torch.get_num_threads()]


def token_ids(file: Path, text: str) -> list[int]:
    with tempfile.TemporaryDirectory() as scratch:
        (prompt := Path(scratch, "prompt")).write_bytes(text.encode())
        printed = run("tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape", "--log-disable")
    return json.loads(printed.partition("\0")[0])


def answer(file: Path, question: str, tokens: int) -> str:
    """The greedy reply to one turn, through the file's chat template."""
    flags = ["--jinja", "-cnv", "--single-turn", "--no-display-prompt", "--temp", 0, "-c", 256, "-n", tokens]
    printed = run("completion", "-m", file, "-p", question, *flags, *threads())
    return printed.partition("\0")[0].strip()


def predictions(file: Path, text: Path, length: int, chunks: int) -> tuple[Tensor, Tensor]:
    """Token ids `[chunks, length]`, and the log-probabilities of the half that llama.cpp scores."""
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch, "logits")
        flags = ["-c", length, "-b", length, "--chunks", chunks, "--kl-divergence-base", dump, "--no-warmup"]
        run("perplexity", "-m", file, "-f", text, *flags, *INTEGER_KERNELS, *threads())
        data = dump.read_bytes()
    _, classes, chunks = np.frombuffer(data, np.int32, 3, offset=len("_logits_")).tolist()
    ids = np.frombuffer(data, np.int32, chunks * length, offset=20)
    # A row is two floats, a step and a floor, then a 16-bit multiple of the step for each class.
    rows = np.frombuffer(data, np.uint16, offset=20 + ids.nbytes).reshape(chunks, length // 2 - 1, -1)
    step, floor = torch.from_numpy(rows[..., :4].copy().view(np.float32)).chunk(2, -1)
    levels = torch.from_numpy(rows[..., 4 : 4 + classes].astype(np.float32))
    return torch.tensor(ids).view(chunks, length).long(), levels.mul_(step).add_(floor)


@torch.no_grad()
def own_predictions(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """The same log-probabilities from transformers."""
    logits = model.eval()(input_ids=ids, use_cache=False, logits_to_keep=ids.shape[1] // 2).logits
    return logits[:, :-1].log_softmax(-1)


def kl(expected: Tensor, found: Tensor) -> float:
    return float((expected.exp() * (expected - found.log_softmax(-1))).sum(-1).mean())
