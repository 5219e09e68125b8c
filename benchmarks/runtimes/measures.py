"""The KL, the speed and a reply of an export in its runtime."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean, median
from time import process_time
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.runtimes.files import MODEL
from benchmarks.runtimes.runners import MLX, ONNX, LibTorch, build_example, run_example
from benchmarks.speed.measuring import seconds_each
from hf_qat import load_packed
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS, token_kl
from hf_qat.integrations.transformers.load import load_float
from hf_qat.serialization.folder import digest_of
from hf_qat.serialization.source import Source
from hf_qat.serialization.weight_files import WeightFiles
from hf_qat.targets.mlx.tensors import read_tensors

Logits = Callable[[list[int]], Tensor]
QUESTION = "What is the capital of France?"
_REPLY_TOKENS, _TIMED_TOKENS, _ROUNDS = 32, {"mlx": 8, "onnx": 128, "libtorch": 128}, 5
_float_model = cache(partial(load_float, MODEL))


@torch.no_grad()
def kl(logits_of: Logits, text: Path, cache: Path, windows: int = WINDOWS) -> float:
    """The usual measure, on its first `windows`."""
    if not (file := cache / f"reference-{digest_of([text])}.safetensors").exists():
        ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text.read_text(encoding="utf-8")))
        starts = torch.linspace(0, len(ids) - WINDOW_LENGTH, WINDOWS).round().long()
        ids = ids[starts[:, None] + torch.arange(WINDOW_LENGTH)]
        hidden = torch.cat([_float_model().model(row[None]).last_hidden_state for row in ids])
        save_file({"ids": ids, "hidden": hidden}, file)
    stored = load_file(file)
    pairs = islice(zip(stored["ids"].tolist(), stored["hidden"], strict=True), windows)
    return fmean(
        float(token_kl(logits_of(ids), _float_model().lm_head(hidden)).mean()) for ids, hidden in pairs
    )


def in_runtime(runtime: str, folder: Path) -> Logits:
    """In its default precision. LibTorch gets one token at a time: it gives only the last one's logits."""
    runner: Any = {"mlx": MLX, "onnx": ONNX, "libtorch": LibTorch}[runtime](folder)
    return lambda ids: runner.logits([[each] for each in ids] if runtime == "libtorch" else [ids])


def in_transformers(folder: Path, is_mlx: bool = False) -> Logits:
    """A saved model, or the weights of any MLX folder of 4-bit layers, in fp32."""
    model = load_float(MODEL if is_mlx else str(folder))
    if is_mlx:
        tensors = read_tensors(WeightFiles([folder / "model.safetensors"]), Source("", folder), model)
        model.load_state_dict(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    return lambda ids: model(torch.tensor([ids]), use_cache=False).logits[0]


def reply(runtime: str, folder: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens: Iterable[int]
    if runtime == "libtorch":
        tokens, _ = run_example(_example(folder), folder, _prompt(folder, QUESTION), _REPLY_TOKENS)
    else:
        tokens = (MLX if runtime == "mlx" else ONNX)(folder).greedy(_prompt(folder, QUESTION))
    return tokenizer.decode(list(takewhile(tokenizer.eos_token_id.__ne__, islice(tokens, _REPLY_TOKENS))))


def speed(runtime: str, ours: Path, theirs: Path) -> float:
    """Our tokens a second over those of the runtime's own file, or for LibTorch those of `load_packed`."""
    count, prompt = _TIMED_TOKENS[runtime], _prompt(ours, "Tell me a long story about a lighthouse keeper.")
    if runtime == "libtorch":
        return _example_speed(ours, theirs, prompt, count)
    streams = {
        name: MLX(folder).greedy(prompt[:1])
        if runtime == "mlx"
        else ONNX(folder).greedy(prompt[:1], count * (_ROUNDS + 2), stops=False)
        for name, folder in (("ours", ours), ("theirs", theirs))
    }

    def decode(name: str) -> None:
        assert len(list(islice(streams[name], count))) == count

    seconds = seconds_each({name: partial(decode, name) for name in streams}, _ROUNDS, clock=process_time)
    return seconds["theirs"] / seconds["ours"]


def _example_speed(folder: Path, saved: Path, prompt: Sequence[int], count: int) -> float:
    """Both times are for the prompt and an equally long reply, and leave out loading."""
    model, program, own_seconds = load_packed(saved), _example(folder), []
    count = len(run_example(program, folder, prompt, count)[0])
    options = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count}
    runs = {
        "ours": lambda: own_seconds.append(run_example(program, folder, prompt, count)[1]),
        "theirs": lambda: model.generate(torch.tensor([prompt]), **options),
    }
    return seconds_each(runs, _ROUNDS)["theirs"] / median(own_seconds[1:])


def _prompt(folder: Path, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )


def _example(folder: Path) -> Path:
    return build_example(folder, folder.parents[1] / "build")
