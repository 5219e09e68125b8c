"""What `eval`, `inspect` and `compare` share: their flags, the models that they open, and the scoring."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedModel

from hf_qat.data.readers.reading import Reading
from hf_qat.data.templating import Templating
from hf_qat.errors import QATError
from hf_qat.evaluation.measure import MAX_EVAL_SAMPLES, Measure
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS, Reference, require_same_vocabulary
from hf_qat.flags import flag, list_flag
from hf_qat.integrations.transformers.language_model import LanguageModel, load_for_scoring
from hf_qat.kernels.device import default_device
from hf_qat.recipe.data import sequence_length
from hf_qat.recipe.settings import SourceFlags
from hf_qat.reporting.table import Result, Table
from hf_qat.serialization.manifest import Manifest
from hf_qat.targets.base import Export
from hf_qat.targets.table import open_export

Opened = LanguageModel | Export
"""A float model, one of ours or an export, before its weights are read."""
MODEL, REFERENCE = "model", "reference"


@dataclass
class ScoringFlags(SourceFlags, Reading, Templating):
    reference: str | None = flag("The model to measure KL and agreement from.")
    text: list[str] | None = list_flag("Files of text or chats, each scored on its own.")  # noqa: RUF009
    windows: int | None = flag(f"How many windows to score, spread evenly over plain text: {WINDOWS}.")
    max_length: int | None = flag(f"Tokens in a window: {WINDOW_LENGTH}. If it is given, it also cuts chats.")
    max_eval_samples: int = flag(f"The most chats of a file to score: {MAX_EVAL_SAMPLES}.", MAX_EVAL_SAMPLES)

    def open_export(self, name: str) -> Export | None:
        how = self.model_revision, self.subfolder, self.trust_remote_code, self.attn_implementation
        return open_export(name, *how)


def open_models(flags: ScoringFlags, name: str) -> tuple[Opened, Opened | None]:
    """The model of that name, with the chosen chat template, and the `--reference`.

    A revision or subfolder that a model in a folder cannot have is the reference's.
    """
    other, unplaced = flags.reference, replace(flags, model_revision=None, subfolder=None)
    exported = unplaced.open_export(other) if other else None
    if export := flags.open_export(name):
        if (flags.chat_template, flags.chat_template_kwargs) != (None, None):
            raise QATError(
                f"{name} is an export, which is scored with the chat template that it holds: drop "
                "--chat_template and --chat_template_kwargs."
            )
        return export, LanguageModel.open(unplaced.open(other)) if other and not exported else exported
    if exported or not other:
        return LanguageModel.open(flags.templated(flags.open(name))), exported
    theirs = {}
    if Path(name).is_dir() and not Path(other).is_dir():
        theirs["revision"], flags = flags.model_revision, replace(flags, model_revision=None)
    if Path(name).is_dir() and not Path(name, flags.subfolder or "").is_dir():
        theirs["subfolder"], flags = flags.subfolder, replace(flags, subfolder=None)
    source = flags.open(name)
    return LanguageModel.open(flags.templated(source)), LanguageModel.open(source.beside(other, **theirs))


def load(model: Opened) -> PreTrainedModel:
    """Loads a model in fp32, on the device that scores."""
    device = default_device()
    return model.load().to(device) if isinstance(model, Export) else load_for_scoring(model.source, device)


def manifest_of(model: Opened) -> Manifest | None:
    return None if isinstance(model, Export) else model.source.manifest


class Scoring:
    """A model and the files that it is scored on. All is checked before any weight is read."""

    def __init__(
        self,
        flags: ScoringFlags,
        model: Opened,
        reference: Opened | None,
        others: Sequence[Opened] = (),
        stride: int | None = None,
    ) -> None:
        """The windows are made short enough for the `others` too."""
        for name, least in ("windows", 1), ("max_length", 2), ("max_eval_samples", 1):
            if (value := getattr(flags, name)) is not None and value < least:
                raise QATError(f"--{name} {value} leaves nothing to score: use at least {least}.")
        if stride is not None and flags.windows is not None:
            raise QATError("--stride scores the whole text, and --windows a sample of it: keep one.")
        if reference is not None:
            require_same_vocabulary(model, reference, exactly=False)
        self.model, self.reference, self._is_whole = model, reference, stride is not None
        skeletons = [each.skeleton for each in (*others, model, reference or model)]
        for skeleton in skeletons:
            sequence_length(skeleton, flags.max_length)
        limits = (flags.max_length, flags.max_eval_samples, flags.windows or WINDOWS, stride)
        measure = Measure(model.tokenizer, skeletons, *limits)
        self.files = measure.read(flags.text or [], flags)

    def run_reference(self, loaded: PreTrainedModel | None = None) -> Reference:
        """Runs the reference, or the model if there is none. With --stride it stays loaded instead."""
        loaded = loaded or load(self.reference or self.model)
        return Reference(loaded, self.files, holds_model=self._is_whole or self.reference is None)

    def tables(self, reference: Reference, loaded: PreTrainedModel | None = None) -> list[Table]:
        """For each file: the reference's result, if there is one, and the model's."""
        if self.reference is None:
            rows = [(MODEL, self.model, reference.own_scores())]
        else:
            gc.collect()  # a loaded model refers to itself
            scores = reference.score(loaded or load(self.model))
            rows = [(REFERENCE, self.reference, reference.own_scores()), (MODEL, self.model, scores)]
        return [
            Table.of(file, [Result(label, each.weight_bytes, scores[index]) for label, each, scores in rows])
            for index, file in enumerate(self.files)
        ]
