"""The card that every saved model and every export's folder gets."""

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers.models.auto import modeling_auto
from transformers.utils import CHAT_TEMPLATE_FILE

from hf_qat.errors import printable
from hf_qat.grids.scheme import NAMED_GRIDS
from hf_qat.serialization.ancestor import SOURCE_KEY, Ancestor
from hf_qat.serialization.folder import own_auto_class, read_card_data, read_config, read_json
from hf_qat.serialization.lineage import ADAPTED, CONTINUED_FROM, LINEAGE, is_fine_tuned
from hf_qat.serialization.manifest import Manifest, is_for_servers
from hf_qat.serialization.redaction import Redactor

_NOT_CONFIG = ("recipe", "dropped", SOURCE_KEY, ADAPTED, *LINEAGE)
_NOT_FROM_TRAINER = ("tags", "library_name", "licence")  # TRL writes the last, with a placeholder
_REPLY_TOKENS = 128
_TASKS = (
    ("IMAGE_TEXT_TO_TEXT", "AutoModelForImageTextToText", "image-text-to-text"),  # some are causal LMs too
    ("CAUSAL_LM", "AutoModelForCausalLM", "text-generation"),
    ("SEQ_TO_SEQ_CAUSAL_LM", "AutoModelForSeq2SeqLM", "text-generation"),
    ("SPEECH_SEQ_2_SEQ", "AutoModelForSpeechSeq2Seq", "automatic-speech-recognition"),
    ("CTC", "AutoModelForCTC", "automatic-speech-recognition"),
    ("MASKED_LM", "AutoModelForMaskedLM", "fill-mask"),
    ("SEQUENCE_CLASSIFICATION", "AutoModelForSequenceClassification", "text-classification"),
    ("TOKEN_CLASSIFICATION", "AutoModelForTokenClassification", "token-classification"),
    ("QUESTION_ANSWERING", "AutoModelForQuestionAnswering", "question-answering"),
    ("IMAGE_CLASSIFICATION", "AutoModelForImageClassification", "image-classification"),
    ("AUDIO_CLASSIFICATION", "AutoModelForAudioClassification", "audio-classification"),
)


@dataclass(frozen=True)
class Figures:
    """The kept model's scores on one file or task, for the card's header."""

    name: str
    measure: str
    metrics: Mapping[str, tuple[float, float | None]]
    """Each with its standard error, if it has one."""


@dataclass(frozen=True)
class ScoredFile:
    figures: Figures
    verdict: str
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Outcome:
    """What a run of the recipe adds to a card."""

    is_fine_tuned: bool
    kept: str
    files: Sequence[ScoredFile]
    legend: str
    has_shipped_row: bool
    gates: Sequence[str]
    tasks: Sequence[Figures]
    task_rows: Sequence[Sequence[str]]
    tasks_legend: str
    script: str
    settings: Mapping[str, Any]
    hardware: str | None
    exports: Sequence[str]
    """The targets that the run exported to."""


@dataclass(frozen=True)
class RuntimeCard:
    """What cards say of one target. The texts are Jinja, and may use the macros of card_parts.md.jinja."""

    target: str
    section: str
    """Its part of "Other runtimes" in a model's card. `is_exported` says if the folder has the export."""
    title: str = ""
    """The end of an export's title. This field and the rest are only for the export's own card."""
    summary: str = ""
    """What the export is. `file` is the name of its weight file."""
    usage: str = ""
    tags: Sequence[str] = ()
    library_name: str = "transformers"
    float_dtype: str | None = None
    """The dtype of the unquantized matrices, if the export changes it."""
    is_scored: bool = True
    """Whether `hf-qat eval` reads the export."""


def model_card(
    folder: Path,
    manifest: Manifest | None,
    ancestor: Ancestor | None,
    targets: Sequence[RuntimeCard] = (),
    run: Outcome | None = None,
    trainer_card: str | None = None,
) -> str:
    """The card of the model in `folder`, which the `targets` can hold. No manifest means a float baseline.

    A `trainer_card` comes first, and our text follows it.
    """
    card = _Card(folder, manifest, ancestor, run)
    made_with, was_trained = manifest and _config_call(manifest), trainer_card is not None
    body = card.render("card.md.jinja", targets=targets, was_trained=was_trained, made_with=made_with)
    if trainer_card is None:
        return _joined(card.front_matter(tags=()), body)
    theirs = ModelCard(trainer_card, ignore_metadata_errors=True)
    ours = card.front_matter(theirs.data.get("tags", ())).to_dict()
    given = {key: value for key, value in theirs.data.to_dict().items() if key not in _NOT_FROM_TRAINER}
    return _joined(ModelCardData(**ours | given), f"{theirs.text.strip()}\n\n{body}")


def export_card(
    folder: Path,
    manifest: Manifest,
    ancestor: Ancestor | None,
    runtime: RuntimeCard,
    file: str,
    run: Outcome | None,
) -> str:
    """The card of an export of the model in `folder`. `file` is the name of its weight file."""
    card = _Card(folder, manifest, ancestor, run)
    card.title += f", {runtime.title}"
    body = card.render("card_export.md.jinja", runtime=runtime, file=file)
    return _joined(card.front_matter(runtime.tags, runtime.library_name), body)


class _Card:
    """What the cards of a model and of its exports say alike."""

    def __init__(
        self, folder: Path, manifest: Manifest | None, ancestor: Ancestor | None, run: Outcome | None
    ) -> None:
        self.manifest, self.ancestor, self.run = manifest, ancestor or Ancestor("a float model"), run
        self.public, config = Redactor(run.settings if run else {}), read_config(folder)
        self.grid_tags = _grid_tags(manifest) if manifest else []
        self.is_for_servers = is_for_servers(config)
        self.is_fine_tuned = run.is_fine_tuned if run else bool(manifest and is_fine_tuned(manifest))
        self.is_adapted = manifest is not None and ADAPTED in manifest.settings
        self.model_class, self.task = _task(config, self.ancestor.has_own_code)
        self.generates = self.model_class in ("AutoModelForCausalLM", "AutoModelForImageTextToText")
        self.chats = self.generates and _has_chat_template(folder)
        context = config.get("max_position_embeddings") or config.get("n_positions")
        self.reply_tokens = min(_REPLY_TOKENS, context // 8) if isinstance(context, int) else _REPLY_TOKENS
        grid = f" in {' and '.join(map(str.upper, self.grid_tags))}" * bool(self.grid_tags)
        self.title = self.public.name(self.ancestor.name) + ", fine-tuned" * self.is_fine_tuned + grid

    def front_matter(self, tags: Sequence[str], library_name: str = "transformers") -> ModelCardData:
        # The Hub lists "quantized" models as copies of their base. One that has learned data is none, nor is
        # one whose source, a local folder, only descends from that base.
        has_other_source = self.ancestor.descends_from and not self.ancestor.is_copy
        differs = self.is_fine_tuned or self.is_adapted or has_other_source
        relation = "finetune" if differs else "quantized" if self.grid_tags else None
        licence: dict[str, Any] = {key: self.public.name(each) for key, each in self.ancestor.licence.items()}
        return ModelCardData(
            library_name=library_name,
            pipeline_tag=self.task,
            tags=["hf_qat", *["quantization-aware-training"] * bool(self.grid_tags), *self.grid_tags, *tags],
            base_model=self.ancestor.hub_id,
            base_model_relation=self.ancestor.hub_id and relation,
            model_name=self.title,
            eval_results=(self.run and _eval_results(self.run, self.public)) or None,
            **licence,
        )

    def render(self, template: str, **values: Any) -> str:
        earlier = self.manifest.settings.get(CONTINUED_FROM, []) if self.manifest else []
        return _TEMPLATES.get_template(template).render(vars(self) | values, continued_from=earlier).strip()


def tagged(card: str, tags: Iterable[str]) -> str:
    """The card with these tags too, as the Hub's client writes it: a push of a tokenizer writes it again."""
    parsed = ModelCard(card, ignore_metadata_errors=True)
    parsed.data["tags"] = list(dict.fromkeys([*(parsed.data.get("tags") or []), *tags]))
    return str(parsed)


def without_source(card: str, path: str, name: str) -> str:
    """A trainer's card with `name` where it has taken the `path` of a local model for a Hub id."""
    parsed = ModelCard(card, ignore_metadata_errors=True)
    parsed.data.pop("base_model")
    parsed.text = re.sub(rf"\[{re.escape(path)}\]\([^)]*\)", lambda _: _as_text(name), parsed.text)
    return str(parsed)


def added_tags(card: Path) -> list[str]:
    """The tags of a card that do not describe the grid, and so hold for the next model too."""
    tags = map(str, read_card_data(card).tags or ())
    return [tag for tag in tags if tag not in NAMED_GRIDS and not re.fullmatch(r"int\d", tag)]


def _joined(front_matter: ModelCardData, body: str) -> str:
    return str(ModelCard(f"---\n{front_matter.to_yaml()}\n---\n\n{body}\n"))


def _grid_tags(manifest: Manifest) -> list[str]:
    """Such as "int4" and "q4_k", narrowest first."""
    grids = sorted({(scheme.grid.bits, scheme.grid.name) for scheme in manifest.schemes.values()})
    return [name if name in NAMED_GRIDS else f"int{bits}" for bits, name in grids]


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    has_file = (folder / CHAT_TEMPLATE_FILE).is_file()
    return config.is_file() and (has_file or bool(read_json(config).get("chat_template")))


def _task(config: Mapping[str, Any], has_own_code: bool) -> tuple[str, str | None]:
    """The class to load the model with, and its task on the Hub."""
    architecture = (config.get("architectures") or ["AutoModel"])[0]
    if has_own_code and (auto_class := own_auto_class(config)):
        return auto_class, next((task for _, name, task in _TASKS if name == auto_class), None)
    for kind, auto_class, task in _TASKS:
        if architecture in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values():
            return auto_class, task
    is_bare = architecture in modeling_auto.MODEL_MAPPING_NAMES.values() or not architecture.isidentifier()
    return "AutoModel" if is_bare else architecture, None


def _config_call(manifest: Manifest) -> str | None:
    settings = Redactor(manifest.settings).settings
    given = [f"    {key}={value!r}," for key, value in settings.items() if key not in _NOT_CONFIG]
    return "\n".join(["QATConfig(", *given, ")"]) if given else None


def _eval_results(run: Outcome, public: Redactor) -> list[EvalResult]:
    results, kinds = [], set[str]()
    for number, figures in enumerate([*(file.figures for file in run.files), *run.tasks], 1):
        name = public.name(figures.name)
        kind = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "text"
        kinds.add(kind := f"{kind}-{number}" if kind in kinds else kind)  # the Hub joins results of one type
        results += [
            EvalResult(
                task_type="text-generation",
                dataset_type=kind,
                dataset_name=name,
                dataset_args={"measure": figures.measure},
                metric_type=public.name(metric),
                metric_value=float(f"{value:.5g}"),
                metric_args=None if error is None else {"standard_error": float(f"{error:.3g}")},
            )
            for metric, (value, error) in figures.metrics.items()
            if math.isfinite(value)
        ]
    return results


def _as_text(words: object) -> str:
    """Escapes a user's text with character references, which mean the same in Markdown, HTML and Jinja."""
    markup = r"[^\w ,./%:;()'±+-]|\b_|_\b|:(?=\S)|(?<=www)\."
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", str(words))


def _as_word(name: str) -> str:
    """Quotes a name for a shell, on one line, so that it cannot end the code block that it is in."""
    return shlex.quote(printable(name))


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


@jinja2.pass_context
def _expanded(context: Any, text: str, **values: Any) -> str:
    """Renders one of the texts of a `RuntimeCard`, with all that the card's template knows."""
    return _compiled(text).render(context.get_all(), **values).strip()


@cache
def _compiled(text: str) -> jinja2.Template:
    """Each text is compiled once: compiling would take most of a small model's save."""
    return _TEMPLATES.from_string('{% import "card_parts.md.jinja" as parts with context %}' + text)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("hf_qat", "serialization"),
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters.update(text=_as_text, fenced=_fenced, word=_as_word, expanded=_expanded)
_TEMPLATES.filters["name"] = jinja2.pass_context(lambda context, words: context["public"].name(words))
