"""What `eval`, `inspect` and `compare` share: their flags, the models that they open, and the scoring."""

import argparse
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, TypeVar

from transformers import HfArgumentParser, PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.commands import Parser, open_sources
from hf_qat.data.readers.reading import Reading
from hf_qat.data.templating import Templating
from hf_qat.errors import QATError
from hf_qat.evaluation.measure import MAX_EVAL_SAMPLES, Measure
from hf_qat.evaluation.scored import Scored
from hf_qat.evaluation.scoring import WINDOW_LENGTH, WINDOWS, Reference, require_same_vocabulary
from hf_qat.integrations.transformers.language_model import LanguageModel, load_for_scoring
from hf_qat.kernels.device import default_device
from hf_qat.recipe.data import sequence_length
from hf_qat.reporting.table import Result, Table
from hf_qat.serialization.manifest import Manifest
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export
from hf_qat.targets.table import open_export

Flags = TypeVar("Flags")
MODEL, REFERENCE = "model", "reference"


class ScoringParser(Parser, HfArgumentParser):
    def __init__(self, command: str, *groups: Any) -> None:
        """`groups` are dataclasses of further flags."""
        groups = (Reading, Templating, *groups)
        HfArgumentParser.__init__(
            self, groups, prog=f"hf-qat {command}", formatter_class=argparse.HelpFormatter
        )
        self.add_source_flags()
        self.add_argument("--reference", help="the model to measure KL and agreement from")
        self.add_argument(
            "--text",
            nargs="+",
            action="extend",
            default=[],
            help="files of text or chats, each scored on its own",
        )
        self.add_argument("--windows", type=int, help=f"how many, spread evenly over plain text ({WINDOWS})")
        self.add_argument(
            "--max_length", type=int, help=f"tokens in a window ({WINDOW_LENGTH}); also cuts chats, if given"
        )
        self.add_argument(
            "--max_eval_samples",
            type=int,
            default=MAX_EVAL_SAMPLES,
            help=f"the most chats of a file to score, spread evenly ({MAX_EVAL_SAMPLES})",
        )

    def parse_with_model(self, argv: Sequence[str]) -> argparse.Namespace:
        """The model may come last, even straight after the files of `--text`."""
        self.add_argument("model", nargs="?", help="a folder, a Hub id or an export")
        arguments = self.parse_args(argv)
        if arguments.model is None:
            if len(arguments.text) < 2:
                self.error("the following arguments are required: model")
            arguments.model = arguments.text.pop()
        return arguments


def flags_of(group: type[Flags], arguments: argparse.Namespace) -> Flags:
    return group(**{each.name: getattr(arguments, each.name) for each in fields(group)})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Opened:
    """A float model, one of ours or an export, before its weights are read."""

    name: str
    skeleton: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    weight_bytes: int
    load: Callable[[], PreTrainedModel]
    """Loads the model in fp32, on the device that scores."""
    source: Source | None = None
    """None for an export."""

    @classmethod
    def of(cls, found: Source | Export) -> "Opened":
        if isinstance(found, Export):
            load = lambda: found.load().to(default_device())  # noqa: E731
            return cls(found.name, found.skeleton, found.tokenizer, found.weight_bytes, load)
        model, load = LanguageModel.open(found), partial(load_for_scoring, found, default_device())
        return cls(model.name, model.skeleton, model.tokenizer, model.weight_bytes, load, found)

    @property
    def manifest(self) -> Manifest | None:
        return None if self.source is None else self.source.manifest


def open_models(arguments: argparse.Namespace, name: str) -> tuple[Opened, Opened | None]:
    """The model of that name, with the chosen chat template, and the `--reference`."""
    how = (arguments.trust_remote_code, arguments.attn_implementation)
    reference, templating = arguments.reference, flags_of(Templating, arguments)
    theirs: Source | Export | None = open_export(reference, None, None, *how) if reference else None
    if export := open_export(name, arguments.model_revision, arguments.subfolder, *how):
        if templating != Templating():
            raise QATError(
                f"{name} is an export, which is scored with the chat template that it holds: drop "
                "--chat_template and --chat_template_kwargs."
            )
        model = Opened.of(export)
        if reference and not theirs:
            theirs = Source.open(reference, trust_remote_code=how[0], attn_implementation=how[1])
    else:
        named = argparse.Namespace(**{**vars(arguments), "model": name})
        source, beside = open_sources(named, None if theirs else reference)
        model, theirs = Opened.of(templating.templated(source)), theirs or beside
    return model, None if theirs is None else Opened.of(theirs)


class Scoring:
    """A model and the files that it is scored on. All is checked before any weight is read."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        model: Opened,
        reference: Opened | None,
        others: Sequence[Opened] = (),
        stride: int | None = None,
    ) -> None:
        """The windows are made short enough for the `others` too."""
        for name, least in ("windows", 1), ("max_length", 2), ("max_eval_samples", 1):
            if (value := getattr(arguments, name)) is not None and value < least:
                raise QATError(f"--{name} {value} leaves nothing to score: use at least {least}.")
        if stride is not None and arguments.windows is not None:
            raise QATError("--stride scores the whole text, and --windows a sample of it: keep one.")
        if reference is not None:
            require_same_vocabulary(model, reference, exactly=False)
        self.model, self.reference, self._is_whole = model, reference, stride is not None
        skeletons = [each.skeleton for each in (*others, model, reference or model)]
        for skeleton in skeletons:
            sequence_length(skeleton, arguments.max_length)
        limits = (arguments.max_length, arguments.max_eval_samples, arguments.windows or WINDOWS, stride)
        measure = Measure(model.tokenizer, skeletons, *limits)
        self.files: list[Scored] = measure.read(arguments.text, flags_of(Reading, arguments))

    def run_reference(self, loaded: PreTrainedModel | None = None) -> Reference:
        """Runs the reference, or the model if there is none. With --stride it stays loaded instead."""
        loaded = loaded or (self.reference or self.model).load()
        return Reference(loaded, self.files, holds_model=self._is_whole or self.reference is None)

    def tables(self, reference: Reference, loaded: PreTrainedModel | None = None) -> list[Table]:
        """For each file: the reference's result, if there is one, and the model's."""
        if self.reference is None:
            rows = [(MODEL, self.model, reference.own_scores())]
        else:
            gc.collect()  # a loaded model refers to itself
            scores = reference.score(loaded or self.model.load())
            rows = [(REFERENCE, self.reference, reference.own_scores()), (MODEL, self.model, scores)]
        return [
            Table.of(file, [Result(label, each.weight_bytes, scores[index]) for label, each, scores in rows])
            for index, file in enumerate(self.files)
        ]
