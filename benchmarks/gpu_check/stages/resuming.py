"""A `Trainer` that resumes must end where the unbroken one did, with dropout and the loss scale."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from transformers import Trainer

from benchmarks.gpu_check.bench import Bench, Checks, Figure
from benchmarks.gpu_check.comparing import kl, logits_of, require_on
from benchmarks.gpu_check.models import load_for_qat, random_tokens, small_model, training_arguments
from hf_qat import QuantizerPlugin


def checks(bench: Bench) -> Checks:
    cases = [("full", "bf16"), ("lora", "fp16"), ("scales", "fp32")]
    return {", ".join(case): partial(_resumed, bench, *case) for case in cases}


def _resumed(bench: Bench, mode: str, precision: str) -> Iterator[Figure]:
    source, rows = small_model(bench, "gpt2"), random_tokens(bench, 16)

    def train(checkpoint: Path | None) -> Path:
        steps = {"max_steps": 8, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 4}
        trainer = Trainer(
            model := load_for_qat(source, train_mode=mode),
            training_arguments(bench, bench.device, precision, **steps),
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[QuantizerPlugin(calibration_tokens=512)],
        )
        trainer.train(checkpoint and str(checkpoint))
        require_on(model, bench.device)
        trainer.save_model(str(folder := Path(trainer.args.output_dir, "model")))
        return folder

    unbroken = train(None)
    halfway = unbroken.with_name("checkpoint-4")
    end, middle, resumed = (logits_of(each, rows) for each in (unbroken, halfway, train(halfway)))
    # Some of CUDA's sums come in another order at each run, so the two need not be equal.
    yield Figure("KL from the unbroken run, over the checkpoint's", kl(end, resumed) / kl(end, middle), 0.05)
