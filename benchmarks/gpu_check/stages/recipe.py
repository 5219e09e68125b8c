"""`hf-qat train` and `eval` on the device, against `--use_cpu` in fp32."""

import json
import logging
import signal
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.gpu_check.bench import CPU, Bench, Checks, Figure, as_reference
from benchmarks.gpu_check.commands import hf_qat
from benchmarks.gpu_check.comparing import gain_missed, kl, logits_of
from benchmarks.gpu_check.models import (
    ROW_LENGTH,
    load_float,
    load_for_qat,
    random_tokens,
    small_model,
    train_file,
)
from hf_qat.recipe.footprint import Streaming
from hf_qat.recipe.memory import MemoryPlan

_TEXT = " ".join(f"{number} squared is {number**2}." for number in range(30))


def distillation(bench: Bench) -> Checks:
    return {
        "by default, on its own text": partial(_distilled, bench, has_data=False),
        "scales, fp16": partial(_distilled, bench, "--train_mode=scales", "--fp16"),
        "lora, stopped and resumed": partial(_resumed, bench),
        "eval": partial(_evaluated, bench),
    }


def options(bench: Bench) -> Checks:
    return {"--max_size": partial(_sized, bench), "--objective finetune": partial(_fine_tuned, bench)}


def streamed(bench: Bench) -> Checks:
    homes = ["disk"] if bench.is_tiny else ["the host", "disk"]
    return {f"blocks on {home}": partial(_streamed, bench, home == "disk") for home in homes}


class _Recipe:
    """Runs on one model and one data set."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self.source, self.text = bench, small_model(bench), bench.new_folder() / "text.txt"
        self.text.write_text(_TEXT)
        self._tokens = ROW_LENGTH * (16 if bench.is_tiny else 96)
        self.data = train_file(bench, random_tokens(bench, 2 * self._tokens // ROW_LENGTH))
        self._unseen = random_tokens(bench, 32, seed=1)
        self._expected = logits_of(load_float(self.source), self._unseen)

    def train(self, *flags: str, output: Path | None = None, has_data: bool = True) -> Path:
        output = output or self._bench.new_folder()
        hf_qat(
            *("train", "--model_name_or_path", self.source, "--output_dir", output, "--eval_file", self.text),
            *("--max_length", ROW_LENGTH, "--train_tokens", self._tokens, "--per_device_train_batch_size", 8),
            *(["--train_file", self.data] if has_data else []),
            *(["--use_cpu"] if self._bench.device == CPU else []),
            *flags,
        )
        return output

    def reference(self, *flags: str) -> Path:
        with as_reference():
            return self.train(*flags, "--use_cpu", "--bf16=false")

    def kl(self, model: Any) -> float:
        with as_reference():
            return kl(self._expected, logits_of(model, self._unseen))


@cache
def _with_reference(bench: Bench) -> tuple[_Recipe, Path]:
    recipe = _Recipe(bench)
    return recipe, recipe.reference()


def _distilled(bench: Bench, *flags: str, has_data: bool = True) -> Iterator[Figure]:
    yield from _compared(bench, _with_reference(bench)[0].train(*flags, has_data=has_data))


def _streamed(bench: Bench, on_disk: bool) -> Iterator[Figure]:
    """Every model of the run is offloaded, and loaded in two parts."""
    recipe, streaming = _with_reference(bench)[0], Streaming(True, True, True, on_disk, rounds=2)
    with patch.object(MemoryPlan, "streaming", return_value=streaming):
        output = recipe.train("--train_mode=lora", "--device_memory=8GiB", has_data=on_disk)
    yield from _compared(bench, output)


def _resumed(bench: Bench) -> Iterator[Figure]:
    def stop_once_calibrated(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("Held out, calibrated"):
            signal.raise_signal(signal.SIGTERM)
        return True

    flags, logger = ("--train_mode=lora", "--gradient_checkpointing"), logging.getLogger("hf_qat")
    train = partial(_with_reference(bench)[0].train, *flags, output=bench.new_folder())
    logger.addFilter(stop_once_calibrated)
    try:
        train()
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise
    else:
        raise RuntimeError("The run did not stop.")
    finally:
        logger.removeFilter(stop_once_calibrated)
    yield from _compared(bench, train())


def _compared(bench: Bench, output: Path) -> Iterator[Figure]:
    recipe, reference = _with_reference(bench)
    yield gain_missed(recipe.kl(load_for_qat(recipe.source)), recipe.kl(reference), recipe.kl(output), 0.4)
    actual, expected = _scores(output), _scores(reference)
    yield _error(
        "Error of the reported KL of rounding", *(each["round-to-nearest"] for each in (actual, expected))
    )
    # The recipe would hide a training that does harm, by keeping the calibrated model.
    yield Figure(
        "KL after training, over that before", actual["trained"]["kl"] / actual["calibrated"]["kl"], 1.3
    )


def _evaluated(bench: Bench) -> Iterator[Figure]:
    recipe, reference = _with_reference(bench)
    flags = ("--reference", recipe.source, "--text", recipe.text, "--max_length", ROW_LENGTH)
    actual = json.loads(hf_qat("eval", reference, *flags, "--json"))
    yield _error("Error of the KL", actual, _scores(reference)["kept"])


def _sized(bench: Bench) -> Iterator[Figure]:
    recipe = _Recipe(bench)
    load_for_qat(recipe.source, bits=3).save_pretrained(uniform := bench.new_folder())
    limit = _weight_bytes(uniform) + 50_000
    actual, expected = recipe.train(f"--max_size={limit}B"), recipe.reference(f"--max_size={limit}B")
    yield Figure("Size over the limit", _weight_bytes(actual) / limit, 1)
    yield Figure("KL over the CPU's", recipe.kl(actual) / recipe.kl(expected), 1.3)


def _fine_tuned(bench: Bench) -> Iterator[Figure]:
    """The data has a few dozen different tokens, which is quickly learned."""
    recipe, flags = _Recipe(bench), ("--objective=finetune", "--learning_rate=3e-3", "--max_steps=8")
    rows = 1 + random_tokens(bench, 128) % 32
    recipe.data = train_file(bench, rows)
    start, reference, actual = (
        -float(logits_of(model, rows[:8]).log_softmax(-1)[:, :-1].gather(-1, rows[:8, 1:, None]).mean())
        for model in (load_float(recipe.source), recipe.reference(*flags), recipe.train(*flags))
    )
    yield gain_missed(start, reference, actual, 0.25)


def _scores(output: Path) -> dict[str, dict[str, float]]:
    record = json.loads((output / "run.json").read_text(encoding="utf-8"))
    scores = {result["stage"]: result["scores"] for result in record["results"]}
    return {**scores, "kept": scores[record["kept"]]}


def _error(measure: str, actual: dict[str, float], expected: dict[str, float]) -> Figure:
    return Figure(measure, abs(actual["kl"] / expected["kl"] - 1), 0.03)


def _weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
