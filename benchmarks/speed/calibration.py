"""What calibration asks of a device: its launches, and its memory when the model is streamed."""

import json
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.gpu_check.models import byte_tokenizer
from benchmarks.speed.measuring import Figure, in_fresh_process, peak_bytes
from hf_qat import QATConfig, calibrate
from hf_qat.calibration.calibrate import DEFAULT_TOKENS
from hf_qat.integrations.transformers.load import load_trainable
from hf_qat.kernels import compiling, feedback
from hf_qat.recipe import Job, parse_settings
from hf_qat.recipe.footprint import Streaming
from hf_qat.recipe.memory import MemoryPlan

_VOCABULARY = 512


def launch_figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, 1024, blocks=1)
        count = in_fresh_process(_launches, folder)
    yield Figure(f"Launches to calibrate a block of width 1,024 on {DEFAULT_TOKENS:,} tokens", f"{count:,}")


def streaming_figures() -> Iterator[Figure]:
    peaks = []
    for blocks in 2, 20:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            save_model(folder, 768, blocks)
            peaks.append(in_fresh_process(_streamed_peak, folder))
    ratio = f"{peaks[1] / peaks[0]:.2f}x ({peaks[1] / 2**20:,.0f} MiB)"
    yield Figure("Peak of a streamed run at 20 blocks of width 768, against 2 blocks", ratio)


def save_model(folder: str, width: int, blocks: int) -> None:
    heads = {
        "num_attention_heads": width // 64,
        "num_key_value_heads": math.gcd(width // 64, max(3, width // 256)),
    }
    shape = {"hidden_size": width, "intermediate_size": 7 * width // 2, "num_hidden_layers": blocks}
    config = LlamaConfig(vocab_size=_VOCABULARY, **shape, **heads)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer(_VOCABULARY).save_pretrained(folder)


def _launches(folder: str) -> int:
    """Operations on the tests' pretended accelerator. The CPU's rounding kernel stands in for Triton's."""
    from tests import pretend

    def one_launch(*arguments: object) -> None:
        pretend.launches["round_tile"] += 1
        feedback.KERNELS["cpu"](*arguments)

    pretend.install()
    feedback.KERNELS[pretend.NAME] = one_launch
    compiling.FUSING_DEVICES.add(pretend.NAME)
    model = load_trainable(folder, QATConfig()).to(pretend.NAME)
    pretend.launches.clear()
    calibrate(model, torch.randint(_VOCABULARY, (DEFAULT_TOKENS // 512, 512)).split(8))
    return pretend.launches.total()


def _streamed_peak(folder: str) -> int:
    """From the loading of the teacher to the scoring of the calibrated model, with every model offloaded."""
    os.environ["HF_QAT_CACHE"], data = folder, Path(folder, "rows.jsonl")
    rows = torch.randint(1, _VOCABULARY, (8, 256)).tolist()
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    flags = [f"--model_name_or_path={folder}", f"--output_dir={folder}/out", f"--train_file={data}"]
    flags += ["--max_length=256", "--train_tokens=1024", "--num_train_epochs=0", "--use_cpu"]
    rounds = -(-LlamaConfig.from_pretrained(folder).num_hidden_layers // 8)
    with (
        patch.object(MemoryPlan, "streaming", return_value=Streaming(True, True, True, True, rounds)),
        Job(parse_settings(flags)) as job,
    ):
        training, _ = job.prepare_data()
        job.calibrate(job.load_model(), training)
    return peak_bytes(torch.device("cpu"))
