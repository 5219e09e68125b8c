"""Runs one case, and gives the models to score."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.quality.cases import OURS, ROUND_TO_NEAREST, SIGNED, SIZE_LIMITED, Case
from benchmarks.quality.text import shared_text
from benchmarks.quality.variants import calibration_steps, changed
from hf_qat import QATConfig, load_packed
from hf_qat.calibration.block import Step
from hf_qat.integrations.transformers.load import load_float, load_trainable
from hf_qat.layers.base import oriented
from hf_qat.layers.plan import make_plan
from hf_qat.recipe import Job, parse_settings
from hf_qat.serialization.folder import weight_bytes

_HERE = Path(__file__).parent
_PEERS_ENVIRONMENT = _HERE.parents[1] / ".venv-peers"


@dataclass(frozen=True)
class Outcome:
    stage: str
    model: PreTrainedModel
    seconds: float
    """From the float model's files to the quantized model, without the sampling of the calibration text."""
    weight_bytes: int | None = None


def run_case(case: Case, scratch: Path) -> Iterator[Outcome]:
    if case.method == ROUND_TO_NEAREST:
        start = time.perf_counter()
        model = load_trainable(case.model, _config(case))
        yield Outcome("final", model, time.perf_counter() - start)
        return
    if case.method == OURS:
        flags = _flags(case, scratch)
        with _job(flags, scratch / "text") as job:
            job.prepare_data()  # cached from here on
        with changed(case.variant):
            seconds = _ours(flags, calibration_steps(case.variant), scratch)
        for stage in seconds if case.is_plain else ["final"]:
            packed = load_packed(scratch / stage, dtype=torch.float32)
            yield Outcome(stage, packed, seconds[stage], weight_bytes(scratch / stage))
    else:
        torch.save(training_rows(case, scratch), scratch / "rows.pt")
        yield run_peer(case, scratch)


def _config(case: Case) -> QATConfig:
    return QATConfig(bits=case.bits, group_size=case.group_size)


def _flags(case: Case, scratch: Path) -> dict[str, object]:
    flags: dict[str, object] = {"model_name_or_path": case.model, "train_file": shared_text(case, scratch)}
    flags |= {
        "bits": case.bits,
        "group_size": case.group_size,
        "train_tokens": case.tokens,
        "seed": case.seed,
        "signed_scales": case.variant == SIGNED,
    }
    if case.variant == SIZE_LIMITED:
        load_trainable(case.model, _config(case)).save_pretrained(scratch / "uniform")
        flags["max_size"] = weight_bytes(scratch / "uniform")
    return flags


def _job(flags: dict[str, object], folder: Path) -> Job:
    words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return Job(parse_settings(["--use_cpu", f"--output_dir={folder}", *words]))


def _ours(flags: dict[str, object], steps: list[Step] | None, scratch: Path) -> dict[str, float]:
    """The recipe with its defaults. The time to each stage includes its saving and scoring."""
    start = time.perf_counter()
    with _job(flags, scratch / "final") as job:
        training, held_out = job.prepare_data()
        model = job.load_model()
        job.calibrate(model, training, steps=steps)
        seconds = {"calibrated": time.perf_counter() - start}
        model.save_pretrained(scratch / "calibrated")
        job.train(model, training, held_out)
        job.finish()
    return {**seconds, "final": time.perf_counter() - start}


def training_rows(case: Case, scratch: Path) -> Tensor:
    """The sequences that the recipe trains on, without those that it holds out."""
    corpus = _job(_flags(case, scratch), scratch / "text").context.corpus
    return corpus.sequences.tokens[: corpus.training_tokens].view(-1, corpus.sequences.length).long().clone()


def run_peer(case: Case, scratch: Path) -> Outcome:
    seconds = start_peer(case.method, case.model, case.peer_settings, scratch)["seconds"]
    return Outcome("final", load_peer(case.model, scratch, case.group_size, 2**case.bits), seconds)


def start_peer(method: str, model: str, settings: dict[str, object], folder: Path) -> dict[str, Any]:
    """Runs `peers.py` in `folder`, and returns its seconds and versions."""
    command = [_peers_python(), _HERE / "peers.py", method, model, json.dumps(settings)]
    subprocess.run(list(map(str, command)), check=True, cwd=folder)
    return json.loads((folder / "peer.json").read_text())


def load_peer(name: str, folder: Path, group_size: int, levels: int) -> PreTrainedModel:
    """Raises if the peer left a layer in float, which would earn it too good a score."""
    model = load_float(name)
    model.load_state_dict(torch.load(folder / "state.pt"))
    for path in make_plan(model, QATConfig()).schemes:
        layer = model.get_submodule(path)
        groups = oriented(layer, layer.weight).reshape(-1, group_size).sort().values
        if (groups.diff() != 0).sum(-1).max() >= levels:
            raise RuntimeError(f"The peer left more than {levels} values in a group of {path}.")
    return model


def _peers_python() -> Path:
    python = _PEERS_ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    installed = _PEERS_ENVIRONMENT / "installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", _PEERS_ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "-r", _HERE / "requirements.txt"], check=True)
        installed.touch()
    return python
