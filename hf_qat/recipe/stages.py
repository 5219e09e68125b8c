"""Scores each stage of a run from its saved files, and keeps the best."""

import gc
import math
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.evaluation.scoring import Reference, Scores
from hf_qat.formats.contents import write_float_model
from hf_qat.formats.folder import weight_bytes, writing_to
from hf_qat.formats.source import Source
from hf_qat.formats.writer import add_side_files
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import find_blocks, find_layers
from hf_qat.layers.paging import holding, is_hollow
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.loading.load import load_float, load_packed
from hf_qat.log import logger
from hf_qat.recipe.output import OutputFolder
from hf_qat.reporting.table import Result
from hf_qat.training.monitor import layer_errors


class Stages:
    """`held_out` alone decides which stage is kept. The results show `reported`."""

    def __init__(
        self,
        output: OutputFolder,
        source: Source,
        held_out: Reference,
        reported: Reference,
        float_bytes: int,
        objective: str,
    ) -> None:
        self._output, self._held_out, self._reported, self._objective = output, held_out, reported, objective
        self._source = source
        self._float = Result("float", float_bytes, reported.own_scores())

    def report_on(self, text: str, device: torch.device) -> None:
        """If `text`, a digest, has changed since they were recorded, the stages are scored again.

        Only the kept one still has its files. The others wait until the run comes by them.
        """
        records = self._records
        if self._output.progress.get("scored", text) != text:
            records = {stage: each and {**each, "scores": None} for stage, each in records.items()}
            if (kept := self.kept) is not None:
                records[kept] = self._score(kept, device, self.of_kept("layer_errors"))
        self._output.note(stages=records, scored=text)

    @property
    def results(self) -> list[Result]:
        saved = [(stage, each) for stage, each in self._records.items() if each and each["scores"]]
        return [
            self._float,
            *(Result(stage, each["bytes"], Scores(**each["scores"])) for stage, each in saved),
        ]

    @property
    def kept(self) -> str | None:
        losses = {stage: each["loss"] for stage, each in self._records.items() if each is not None}
        return min(losses, key=losses.__getitem__, default=None)

    def of_kept(self, key: str) -> Any:
        return self._records[str(self.kept)][key]

    def folder(self, stage: str) -> Path:
        return self._output.work / "stages" / stage

    def load(self, stage: str, device: torch.device) -> PreTrainedModel:
        saved = self._source.beside(self.folder(stage))
        if saved.manifest is None:
            return load_float(saved).to(device)
        return load_packed(saved, dtype=torch.float32, device_map=device)

    def is_done(self, stage: str) -> bool:
        return stage in self._records

    def record(self, stage: str, model: PreTrainedModel | None) -> None:
        """None, like a model that is not finite, is a stage without a result."""
        lacks_scores = (self._records.get(stage) or {}).get("scores", True) is None
        if self.is_done(stage) and (model is None or not lacks_scores):
            return
        errors = None if model is None else ranks.first_does(lambda: self._save(stage, model))
        entry = None if model is None or errors is None else self._score(stage, model.device, errors)
        self._output.note(stages={**self._records, stage: entry})
        for other in self._records if ranks.is_first() else ():
            if other != self.kept:
                shutil.rmtree(self.folder(other), ignore_errors=True)

    def measure(self, model: PreTrainedModel) -> int:
        """The bytes of its weight files, headers included."""

        def save() -> int:
            with tempfile.TemporaryDirectory(dir=self._output.work) as folder:
                model.save_pretrained(folder)
                return weight_bytes(folder)

        return ranks.first_does(save)

    @property
    def _records(self) -> dict[str, Any]:
        return self._output.progress.get("stages", {})

    def _save(self, stage: str, model: PreTrainedModel) -> dict[str, float] | None:
        """Returns the error of each layer."""
        errors: dict[str, float] = {}
        for name, part in [*find_blocks(model).items(), ("", model)]:
            with holding(part):
                if not all(each.isfinite().all() for each in part.parameters() if not is_hollow(each)):
                    logger.warning("The %s model holds NaN or infinity and is dropped.", stage)
                    return None
                found = layer_errors(part) if name else _outside_blocks(model)
            errors |= {f"{name}.{layer}".lstrip("."): error for layer, error in found.items()}
        shutil.rmtree(self.folder(stage), ignore_errors=True)
        with writing_to(self.folder(stage)):
            if find_layers(model, TrainableLayer):
                model.save_pretrained(self.folder(stage))
            else:
                write_float_model(model, self._source, self.folder(stage))
                add_side_files(self._source, self.folder(stage))
        return errors

    def _score(self, stage: str, device: torch.device, errors: dict[str, float]) -> dict[str, Any]:
        saved, label = self.load(stage, device), f"Scoring the {stage} model"
        scores = self._held_out.score(saved, label)
        shown = scores if self._reported is self._held_out else self._reported.score(saved, label)
        del saved
        gc.collect()  # a loaded model refers to itself
        release_freed_memory()
        logger.info("Held out, %s: KL %.4f, perplexity %.2f.", stage, scores.kl, scores.perplexity)
        loss = scores.kl if self._objective == "distill" else math.log(scores.perplexity)
        return {
            "loss": math.inf if math.isnan(loss) else loss,
            "scores": asdict(shown),
            "bytes": weight_bytes(self.folder(stage)),
            "layer_errors": errors,
        }


def _outside_blocks(model: PreTrainedModel) -> dict[str, float]:
    blocks = tuple(f"{name}." for name in find_blocks(model))
    layers = [name for name in find_layers(model, TrainableLayer) if not name.startswith(blocks)]
    ties = model.hf_quantizer.manifest.tied_to if layers else {}
    return {name: layer_errors(model.get_submodule(name))[""] for name in layers if name not in ties}
