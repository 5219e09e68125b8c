"""The model card that every saved model gets."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers.models.auto import modeling_auto

from hf_qat.formats.ancestor import SOURCE_KEY, Ancestor
from hf_qat.formats.folder import own_auto_class, read_config, read_metadata
from hf_qat.formats.manifest import Manifest
from hf_qat.formats.public import Public
from hf_qat.layers.float_adapters import ADAPTED

_NOT_CONFIG = ("recipe", "dropped", SOURCE_KEY, ADAPTED)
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
class Outcome:
    """What a run of the recipe adds to a card."""

    objective: str
    scored_on: str
    window_length: int
    kept: str
    table: Sequence[Sequence[str]]
    metrics: Mapping[str, float]
    gates: Sequence[str]
    script: str
    settings: Mapping[str, Any]
    exports: Sequence[str]


def model_card(
    folder: Path,
    manifest: Manifest | None,
    ancestor: Ancestor | None,
    run: Outcome | None = None,
    trainer_card: str | None = None,
) -> str:
    """For the model in `folder`, whose config names its task. No manifest means a float fine-tune.

    A `trainer_card` comes first, and what we say of the grid follows it.
    """
    public, ancestor = Public(run.settings if run else {}), ancestor or Ancestor("a float model")
    bits = sorted({scheme.bits for scheme in manifest.schemes.values()}) if manifest else []
    name = public.name(ancestor.hub_id or ancestor.name)
    title = f"{name} in {' and '.join(f'INT{width}' for width in bits)}" if bits else f"{name}, fine-tuned"
    model_class, task = _task(read_config(folder), ancestor.has_own_code)
    licence: dict[str, Any] = {key: public.name(value) for key, value in ancestor.licence.items()}
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=task,
        tags=["hf_qat", *(["quantization-aware-training"] if bits else []), *(f"int{b}" for b in bits)],
        base_model=ancestor.hub_id,
        base_model_relation=ancestor.hub_id and ("quantized" if manifest else "finetune"),
        model_name=title,
        eval_results=(run and _eval_results(run, public)) or None,
        **licence,
    ).to_dict()
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(text=_as_text, name=public.name, fenced=_fenced)
    template = environment.from_string(files(__package__).joinpath("card.md.jinja").read_text("utf-8"))
    body = template.render(
        title=title,
        ancestor=ancestor,
        manifest=manifest,
        model_class=model_class,
        run=run,
        is_adapted=manifest and ADAPTED in manifest.settings,
        was_trained=trainer_card is not None,
        made_with=manifest and _config_call(manifest),
        command=run and public.command(run.script),
    )
    opening, tags = "", list[str]()
    if trainer_card is not None:
        theirs = ModelCard(trainer_card, ignore_metadata_errors=True)
        opening, tags = f"{theirs.text.strip()}\n\n", theirs.data.get("tags") or []
        given = {key: value for key, value in theirs.data.to_dict().items() if key != "licence"}
        metadata = {**metadata, **given, "tags": metadata["tags"], "library_name": "transformers"}
    header = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    return tagged(f"---\n{header}---\n\n{opening}{body.strip()}\n", tags)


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
    tags = read_metadata(card).get("tags")
    return [
        tag for tag in map(str, tags if isinstance(tags, list) else []) if not re.fullmatch(r"int\d", tag)
    ]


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
    settings = Public(manifest.settings).settings
    given = [f"    {key}={value!r}," for key, value in settings.items() if key not in _NOT_CONFIG]
    return "\n".join(["QATConfig(", *given, ")"]) if given else None


def _eval_results(run: Outcome, public: Public) -> list[EvalResult]:
    text = public.name(run.scored_on)
    dataset: dict[str, Any] = {
        "dataset_type": re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-") or "text",
        "dataset_name": text,
        "dataset_args": {"window_length": run.window_length},
    }
    return [
        EvalResult(
            task_type="text-generation", metric_type=key, metric_value=float(f"{value:.5g}"), **dataset
        )
        for key, value in run.metrics.items()
        if math.isfinite(value)
    ]


def _as_text(words: object) -> str:
    """Character references mean the same in Markdown, HTML and templates: the character itself."""
    return re.sub(
        r"[^\w ,./%:+-]|\b_|_\b|:(?=\S)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", str(words)
    )


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
