"""Scores each stage of a run from its saved files, and keeps the best."""

import gc
import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.evaluation.scores import Scores
from hf_qat.evaluation.scoring import Reference
from hf_qat.formats.folder import weight_bytes, writing_to
from hf_qat.formats.source import Source
from hf_qat.formats.writer import write_float_model
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import find_blocks, find_layers
from hf_qat.layers.paging import holding, is_hollow
from hf_qat.layers.summary import expected_bytes
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.loading.load import load_float, load_packed
from hf_qat.log import logger
from hf_qat.recipe.output import OutputFolder
from hf_qat.recipe.source import LanguageModel
from hf_qat.reporting.table import FLOAT, SHIPPED, TEACHER, Result, Table
from hf_qat.training.monitor import layer_errors

_INPUT = "input"


class Stages:
    """The reference's first file is the held-out data, which alone decides which stage is kept.

    The tables show its other files, or that one if there is no other.
    """

    def __init__(
        self,
        output: OutputFolder,
        source: Source,
        teacher: LanguageModel,
        reference: Reference,
        objective: str,
    ) -> None:
        self._output, self._source, self._reference, self._objective = output, source, reference, objective
        self._reported = slice(1 if len(reference.files) > 1 else 0, None)
        self.files = reference.files[self._reported]
        label = FLOAT if teacher.source.manifest is None else SHIPPED if teacher.source == source else TEACHER
        self._own = {label: self._entry(reference.own_scores(), size_of(teacher))}

    def catch_up(self, device: torch.device) -> None:
        """If the scored files have changed since the stages were recorded, those are scored again.

        Only the kept one still has its files. The others wait until the run comes by them.
        """
        records, shown, digests = self._records, self._shown, [file.digest for file in self.files]
        if self._output.progress.get("scored") != digests:  # the first releases noted none
            records, shown = {stage: each and {**each, "scores": None} for stage, each in records.items()}, {}
            if (kept := self.kept) is not None:
                records[kept] = self._score(kept, device, self.of_kept("layer_errors"))
        self._output.note(stages=records, shown=shown, scored=digests)

    def show(self, label: str, load: Callable[[], PreTrainedModel], weight_bytes: int) -> None:
        """Adds a row that is no candidate for selection. `load` is called only if the tables lack it."""
        if label not in self._own | self._shown:
            self._output.note(
                shown={**self._shown, label: self._entry(self._scores(label, load), weight_bytes)}
            )

    @property
    def tables(self) -> list[Table]:
        """Their rows: the reference, the model as it was shipped, the stages, and what else is shown."""
        start = {label: each for label, each in self._shown.items() if label == SHIPPED}
        entries = self._own | start | self._records | self._shown
        rows = {label: each for label, each in entries.items() if each and each["scores"]}
        # A model that was loaded and saved unchanged would repeat the row of its source.
        if self.kept != _INPUT and _INPUT in rows:
            source = rows.get(SHIPPED) or next(iter(self._own.values()))
            if math.isclose(
                *(each["scores"][0]["perplexity"] for each in (rows[_INPUT], source)), rel_tol=1e-5
            ):
                del rows[_INPUT]
        scored = [(label, each["bytes"], each["scores"]) for label, each in rows.items()]
        return [
            Table.of(file, [Result(label, size, Scores(**scores[index])) for label, size, scores in scored])
            for index, file in enumerate(self.files)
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
        return load_saved(self._source.beside(self.folder(stage)), device)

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

    @property
    def _shown(self) -> dict[str, Any]:
        return self._output.progress.get("shown", {})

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
        return errors

    def _score(self, stage: str, device: torch.device, errors: dict[str, float]) -> dict[str, Any]:
        held_out, *_ = scores = self._scores(stage, lambda: self.load(stage, device))
        logger.info("Held out, %s: KL %.4f, perplexity %.2f.", stage, held_out.kl, held_out.perplexity)
        loss = held_out.kl if self._objective == "distill" else math.log(held_out.perplexity)
        entry = self._entry(scores, weight_bytes(self.folder(stage)))
        return {**entry, "loss": math.inf if math.isnan(loss) else loss, "layer_errors": errors}

    def _scores(self, label: str, load: Callable[[], PreTrainedModel]) -> list[Scores]:
        scores = self._reference.score(load(), f"Scoring the {label} model")
        gc.collect()  # a loaded model refers to itself
        release_freed_memory()
        return scores

    def _entry(self, scores: Sequence[Scores], size: int) -> dict[str, Any]:
        return {"scores": [asdict(each) for each in scores[self._reported]], "bytes": size}


def load_saved(source: Source, device: torch.device) -> PreTrainedModel:
    """A float model or one of ours, as it is scored."""
    if source.manifest is None:
        return load_float(source).to(device)
    return load_packed(source, dtype=torch.float32, device_map=device)


def size_of(model: LanguageModel) -> int:
    """The bytes of its weights. A float model's files may hold a tied weight twice."""
    if model.source.manifest is None:
        return expected_bytes(model.skeleton, None, model.dtype)
    return model.source.weight_bytes()


def _outside_blocks(model: PreTrainedModel) -> dict[str, float]:
    blocks = tuple(f"{name}." for name in find_blocks(model))
    layers = [name for name in find_layers(model, TrainableLayer) if not name.startswith(blocks)]
    ties = model.hf_quantizer.manifest.tied_to if layers else {}
    return {name: layer_errors(model.get_submodule(name))[""] for name in layers if name not in ties}
