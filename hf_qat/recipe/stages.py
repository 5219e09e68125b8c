"""Scores each stage of a run from its saved files, and keeps the best."""

import gc
import math
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_qat.evaluation.scoring import Reference, Scores
from hf_qat.formats.folder import weight_bytes
from hf_qat.loading.load import load_packed
from hf_qat.log import logger
from hf_qat.reporting.table import Result


@dataclass(frozen=True)
class Kept:
    stage: str
    folder: Path
    loss: float


class Stages:
    """`held_out` alone decides which stage is kept. The results show `reported`."""

    def __init__(
        self, work: Path, held_out: Reference, reported: Reference, float_bytes: int, objective: str
    ) -> None:
        self._work, self._held_out, self._reported, self._objective = work, held_out, reported, objective
        self.results = [Result("float", float_bytes, reported.own_scores())]
        self.kept: Kept | None = None

    def record(self, stage: str, model: PreTrainedModel) -> None:
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            logger.warning(
                "The %s model holds NaN or infinity and is dropped: lower the learning rate.", stage
            )
            return
        folder = self._work / stage
        model.save_pretrained(folder)
        saved = load_packed(folder, dtype=torch.float32, device_map=model.device)
        label = f"Scoring the {stage} model"
        scores = self._held_out.score(saved, label)
        shown = scores if self._reported is self._held_out else self._reported.score(saved, label)
        del saved
        gc.collect()  # a loaded model refers to itself
        self.results.append(Result(stage, weight_bytes(folder), shown))
        logger.info("Held out, %s: KL %.4f, perplexity %.2f.", stage, scores.kl, scores.perplexity)

        candidate = Kept(stage, folder, self._loss(scores))
        if self.kept is None or candidate.loss < self.kept.loss:
            self.kept, dropped = candidate, self.kept
        else:
            dropped = candidate
        if dropped is not None:
            shutil.rmtree(dropped.folder)

    def measure(self, model: PreTrainedModel) -> int:
        """The bytes of its weight files, headers included."""
        with tempfile.TemporaryDirectory(dir=self._work) as folder:
            model.save_pretrained(folder)
            return weight_bytes(folder)

    def _loss(self, scores: Scores) -> float:
        loss = scores.kl if self._objective == "distill" else scores.perplexity
        return math.inf if math.isnan(loss) else loss
