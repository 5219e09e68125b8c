"""Candidates and model selection: the model is saved and scored after each step, and the best one is kept.

A candidate is scored from its saved files, as a user would load it. Only the held-out data decides which is
best. The tables show the `--eval_file`s, or the held-out data if there are none.

The scores live in the output folder's progress: the candidates' under "stages", and under "shown" those of
models that are only there for comparison.
"""

import gc
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.data.teacher_cache import LiveHiddenStates
from hf_qat.evaluation.generation import generate_samples
from hf_qat.evaluation.scored import Scored
from hf_qat.evaluation.scores import Scores
from hf_qat.evaluation.scoring import Reference
from hf_qat.integrations.transformers.language_model import LanguageModel
from hf_qat.kernels.device import release_freed_memory
from hf_qat.layers.base import find_blocks, find_layers
from hf_qat.layers.head import Head
from hf_qat.layers.offloading import holding, is_placeholder
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.log import logger
from hf_qat.recipe.data import held_out_sequences
from hf_qat.recipe.preflight import RunContext
from hf_qat.reporting.table import FLOAT, SHIPPED, TEACHER, Result, Table
from hf_qat.serialization.atomic import writing_to
from hf_qat.serialization.folder import weight_bytes
from hf_qat.serialization.writer import write_float_model
from hf_qat.training.arguments import compute_dtype
from hf_qat.training.monitor import layer_errors
from hf_qat.training.parallel.splitting import Outline

INPUT = "input"
"""The candidate that is the source itself: a calibrated model, or the baseline's float one."""


class Selection:
    """A run's candidates, and the teacher's outputs that they are trained on and scored against."""

    def __init__(self, context: RunContext) -> None:
        """Runs the teacher on the user's data, or lets it write its own. Its weights are not kept."""
        self._context, self._output = context, context.output
        source, corpus, folder = context.teacher.source, context.corpus, context.output.work / "teacher"
        teacher, tokenizer = context.load_teacher(folder), context.model.tokenizer
        if context.layout.stages > 1:
            Outline(teacher)  # refuses an architecture that cannot run as a pipeline
        share, identity = (ranks.index(), ranks.count()), ranks.first_does(lambda: source.identity)
        with context.autocast():
            is_live = context.setup.has_live_teacher
            training, self.held_out = corpus.complete(teacher, share, ranks.wait, identity, is_live)
        self.training = training.setting_aside(context.set_aside) if context.set_aside else training
        files = [context.measure.held_out(held_out_sequences(corpus, self.held_out)), *context.eval_files]
        self._reference = Reference(teacher, files, shared=True)
        self._teacher_entry = _entry(self._reference.own_scores(), context.teacher.weight_bytes)
        is_shipped = source == context.model.source
        self._teacher_label = FLOAT if source.manifest is None else SHIPPED if is_shipped else TEACHER
        self.reported_files: Sequence[Scored] = _reported(self._reference.files)
        self._output.once("samples", lambda: ranks.first_does(lambda: generate_samples(teacher, tokenizer)))
        ranks.wait()
        if ranks.is_first():
            shutil.rmtree(folder, ignore_errors=True)

    def start(self) -> None:
        """Scores a source that hf_qat saved, and brings the scores of a resumed run up to date.

        If the reported files have changed, the best candidate is scored again. The others no longer have
        their files, and are scored when the run comes by them.
        """
        gc.collect()  # the teacher, like any loaded model, refers to itself
        entries, shown = self.candidates, self._comparisons
        digests = [file.digest for file in self.reported_files]
        if self._output.progress.get("scored") != digests:
            entries, shown = {name: each and {**each, "scores": None} for name, each in entries.items()}, {}
            if (best := self.best) is not None:
                entries[best] = self._score_candidate(best, entries[best]["layer_errors"])
        self._output.note(stages=entries, shown=shown, scored=digests)
        source = self._context.model.source
        if source.manifest is not None:
            self.add_comparison(
                SHIPPED, lambda: self._context.load_for_scoring(source), source.weight_bytes()
            )

    def teacher_head(self) -> Head | None:
        """What turns the cached hidden states into the teacher's logits. None if the loss has no KL in it."""
        if not self._context.settings.options.distill_weight:
            return None
        with self._context.autocast():
            return self._reference.head.for_softmax()

    @contextmanager
    def teaching(self) -> Iterator[None]:
        """Inside, a teacher whose outputs are not cached is in memory again. All ranks must enter."""
        context, states = self._context, self.training.hidden_states
        if not isinstance(states, LiveHiddenStates):
            yield
            return
        folder = context.output.work / "teacher"
        with states.running(context.load_teacher(folder), compute_dtype(context.arguments)):
            yield
        gc.collect()
        ranks.wait()
        if ranks.is_first():
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def candidates(self) -> dict[str, Any]:
        """Each candidate's "loss", "scores", "bytes" and "layer_errors", or None if it gave no model."""
        return self._output.progress.get("stages", {})

    @property
    def best(self) -> str | None:
        losses = {name: each["loss"] for name, each in self.candidates.items() if each is not None}
        return min(losses, key=losses.__getitem__, default=None)

    def add(self, name: str, model: PreTrainedModel | None) -> None:
        """Saves and scores `model`, unless an earlier run has, and removes the files of all but the best.

        None, like a model that is not finite, marks the step as done without a result.
        """
        context, entries = self._context, self.candidates
        lacks_scores = (entries.get(name) or {}).get("scores", True) is None
        if name in entries and (model is None or not lacks_scores):
            return
        errors = None if model is None else ranks.first_does(lambda: _save_candidate(context, name, model))
        entry = None if errors is None else self._score_candidate(name, errors)
        self._output.note(stages={**entries, name: entry})
        for other in self.candidates.keys() - {self.best} if ranks.is_first() else ():
            shutil.rmtree(context.candidate_folder(other), ignore_errors=True)

    def add_comparison(self, label: str, load: Callable[[], PreTrainedModel], size: int) -> None:
        """Adds a row that cannot be selected to the tables. `load` is called only if they lack it."""
        if label != self._teacher_label and label not in self._comparisons:
            entry = _entry(self._scores(label, load), size)
            self._output.note(shown={**self._comparisons, label: entry})

    def tables(self) -> list[Table]:
        """A table for each reported file: the teacher, the model as shipped, the candidates, and the rest."""
        own, shown = self._teacher_entry, self._comparisons
        shipped = {label: each for label, each in shown.items() if label == SHIPPED}
        entries = {self._teacher_label: own} | shipped | self.candidates | shown
        rows = {label: each for label, each in entries.items() if each and each["scores"]}
        # A model that was loaded and saved unchanged would repeat the row of its source.
        if self.best != INPUT and INPUT in rows:
            saved, source = (row["scores"][0]["perplexity"] for row in (rows[INPUT], rows.get(SHIPPED, own)))
            if math.isclose(saved, source, rel_tol=1e-5):
                del rows[INPUT]
        scored = [(label, each["bytes"], each["scores"]) for label, each in rows.items()]
        return [
            Table.of(file, [Result(label, size, Scores(**scores[index])) for label, size, scores in scored])
            for index, file in enumerate(self.reported_files)
        ]

    @property
    def _comparisons(self) -> dict[str, Any]:
        return self._output.progress.get("shown", {})

    def _score_candidate(self, name: str, errors: dict[str, float]) -> dict[str, Any]:
        held_out, *_ = scores = self._scores(name, lambda: self._context.load_candidate(name))
        logger.info("Held out, %s: KL %.4f, perplexity %.2f.", name, held_out.kl, held_out.perplexity)
        distils = self._context.settings.options.objective == "distill"
        loss = held_out.kl if distils else math.log(held_out.perplexity)
        entry = _entry(scores, weight_bytes(self._context.candidate_folder(name)))
        return {**entry, "loss": math.inf if math.isnan(loss) else loss, "layer_errors": errors}

    def _scores(self, label: str, load: Callable[[], PreTrainedModel]) -> list[Scores]:
        scores = self._reference.score(load(), f"Scoring the {label} model")
        gc.collect()  # a loaded model refers to itself
        release_freed_memory()
        return scores


def _save_candidate(context: RunContext, name: str, model: PreTrainedModel) -> dict[str, float] | None:
    """Returns each layer's quantization error, or None for a model that is not finite."""
    folder, source = context.candidate_folder(name), context.model.source
    with _as_its_source(model, context.model) if context.is_float else nullcontext():
        if (errors := _layer_errors(model)) is None:
            logger.warning("The %s model holds NaN or infinity and is dropped.", name)
            return None
        shutil.rmtree(folder, ignore_errors=True)
        with writing_to(folder):
            if context.is_float:
                write_float_model(model, source, folder)
            else:
                model.save_pretrained(folder, model_card=False)  # only the best one gets a card
    return errors


def _layer_errors(model: PreTrainedModel) -> dict[str, float] | None:
    """None if a weight is not finite. It goes block by block, since the blocks may be offloaded."""
    errors: dict[str, float] = {}
    blocks = find_blocks(model)
    for name, part in [*blocks.items(), ("", model)]:
        with holding(part):
            if not all(each.isfinite().all() for each in part.parameters() if not is_placeholder(each)):
                return None
            if name:
                errors |= {f"{name}.{layer}": error for layer, error in layer_errors(part).items()}
    inside = tuple(f"{name}." for name in blocks)
    for name, layer in find_layers(model, TrainableLayer).items():
        if not name.startswith(inside) and name not in model.hf_quantizer.manifest.tied_to:
            errors[name] = layer_errors(layer)[""]
    return errors


@contextmanager
def _as_its_source(model: PreTrainedModel, source: LanguageModel) -> Iterator[None]:
    """Gives a float model, which trains in fp32, its source's dtype for as long as it is being saved."""
    exact = {each: each.data for each in model.parameters()}
    model.config.use_cache = getattr(source.skeleton.config, "use_cache", False)  # Trainer switches it off
    for parameter in exact:
        parameter.data = parameter.data.to(source.dtype)
    try:
        yield
    finally:
        for parameter, data in exact.items():
            parameter.data = data


def _entry(scores: Sequence[Scores], size: int) -> dict[str, Any]:
    return {"scores": [asdict(each) for each in _reported(scores)], "bytes": size}


def _reported(by_file: Sequence[Any]) -> Sequence[Any]:
    """The entries of the `--eval_file`s, or that of the held-out data if there are none."""
    return by_file[1:] or by_file
