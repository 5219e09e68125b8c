"""The model card that every saved model gets, and the rules for what may be said in public."""

import hashlib
import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCardData, get_token
from transformers.models.auto import modeling_auto
from transformers.utils import CONFIG_NAME

from hf_qat.formats.hub import CARD_NAME, Origin, find_origin
from hf_qat.formats.manifest import Manifest

_SEAL = "<!-- Written by hf_qat, which replaces this card only while it is unedited: {} -->\n"
_TASKS = (
    ("CAUSAL_LM", "AutoModelForCausalLM", "text-generation"),
    ("SEQ_TO_SEQ_CAUSAL_LM", "AutoModelForSeq2SeqLM", "text-generation"),
    ("SPEECH_SEQ_2_SEQ", "AutoModelForSpeechSeq2Seq", "automatic-speech-recognition"),
    ("CTC", "AutoModelForCTC", "automatic-speech-recognition"),
    ("IMAGE_TEXT_TO_TEXT", "AutoModelForImageTextToText", "image-text-to-text"),
    ("MASKED_LM", "AutoModelForMaskedLM", "fill-mask"),
    ("SEQUENCE_CLASSIFICATION", "AutoModelForSequenceClassification", "text-classification"),
    ("TOKEN_CLASSIFICATION", "AutoModelForTokenClassification", "token-classification"),
    ("QUESTION_ANSWERING", "AutoModelForQuestionAnswering", "question-answering"),
    ("IMAGE_CLASSIFICATION", "AutoModelForImageClassification", "image-classification"),
    ("AUDIO_CLASSIFICATION", "AutoModelForAudioClassification", "audio-classification"),
)
_SECRET_NAME = re.compile(r"(^|[_-])(token|secret|password|api_?key|authorization)$", re.IGNORECASE)
_SECRET = re.compile(
    r"\b(hf|api_org)_[A-Za-z0-9]{20,}|(?<=://)[^\s/@]+(?=@)|(?<=token=)[^\s&,]+|(?<=Bearer )\S+"
)
_ROOT = r"(?:file:///?|(?<!:)//|~[\\/]|[A-Za-z]:[\\/]|\\\\|/)"
_PATH_IN_TEXT = re.compile(rf"(?<![\w./\\*<\]}})-]){_ROOT}(?:[^\s/\\\"'<>,;]+[/\\]+)+")


@dataclass(frozen=True)
class Outcome:
    """What a run of the recipe adds to a card."""

    source: str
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


def write_card(folder: Path, manifest: Manifest | None, run: Outcome | None = None) -> None:
    """For the model in `folder`, whose config names its task. No manifest means a float fine-tune."""
    public = Public(run.settings if run else {})
    source = (manifest.base_model if manifest else None) or (run.source if run else None)
    origin = find_origin(source) if source else Origin(None, {})
    bits = sorted({scheme.bits for scheme in manifest.schemes.values()}) if manifest else []
    name = public.name(origin.hub_id or source or "A model")
    title = f"{name} in {' and '.join(f'INT{width}' for width in bits)}" if bits else f"{name}, fine-tuned"
    model_class, task = _task(folder)
    licence: dict[str, Any] = {key: public.name(value) for key, value in origin.licence.items()}
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=task,
        tags=["hf_qat", *(["quantization-aware-training"] if bits else []), *(f"int{b}" for b in bits)],
        base_model=origin.hub_id,
        base_model_relation=origin.hub_id and ("quantized" if manifest else "finetune"),
        model_name=title,
        eval_results=(run and _eval_results(run, public)) or None,
        **licence,
    )
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(text=_as_text, name=public.name, fenced=_fenced)
    template = environment.from_string(files(__package__).joinpath("card.md.jinja").read_text("utf-8"))
    body = template.render(
        title=title,
        source=public.name(source) if source and not origin.is_source else name,
        ancestor=None if origin.is_source else origin.hub_id,
        manifest=manifest,
        model_class=model_class,
        run=run,
        made_with=manifest and _config_call(manifest),
        command=run and public.command(run.script),
    )
    card = f"---\n{metadata.to_yaml()}\n---\n\n{body.strip()}\n\n"
    (folder / CARD_NAME).write_text(card + _seal(card), encoding="utf-8")


def is_ours(card_path: Path) -> bool:
    """Whether a new card may take this path: nothing is there, or a card of ours that nobody has edited."""
    if not card_path.exists():
        return True
    card, start, rest = card_path.read_text("utf-8", "replace").rpartition(_SEAL[:4])
    return start + rest == _seal(card)


class Public:
    """Takes tokens and absolute paths out of a run's settings, and out of any text that goes with them."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._secrets = [
            secret for secret in (get_token(), *_secrets_in(settings)) if secret and len(secret) > 3
        ]
        self.settings: dict[str, Any] = self._value(settings)

    def text(self, words: str) -> str:
        for secret in self._secrets:
            words = words.replace(secret, "[hidden]")
        words = _PATH_IN_TEXT.sub("", _SECRET.sub("[hidden]", words))
        return words.encode("utf-8", "replace").decode()  # a file's name may not be valid Unicode

    def name(self, name: str) -> str:
        """On one line. A name that is a path as a whole may have spaces in it."""
        if re.match(_ROOT, name):
            name = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
        return " ".join(self.text(name).split())

    def command(self, script: str) -> str:
        """The command line that gives these settings."""
        script = self.name(script)
        lines = [f"accelerate launch {shlex.quote(script)}" if script.endswith(".py") else script]
        for flag, value in {**self.settings, "output_dir": "out"}.items():
            values = value if isinstance(value, list) else [value]
            if value is not None and values:
                words = (each if isinstance(each, str) else json.dumps(each) for each in values)
                lines.append(shlex.join([f"--{flag}", *words]))
        return " \\\n  ".join(lines)

    def _value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            kept = {str(key): each for key, each in value.items() if not _SECRET_NAME.search(str(key))}
            return {self.name(key): self._value(each) for key, each in kept.items()}
        if isinstance(value, list | tuple):
            return [self._value(each) for each in value]
        return value if value is None or isinstance(value, int | float) else self.name(str(value))


def _secrets_in(settings: Mapping[str, Any]) -> list[str]:
    own = [
        value for key, value in settings.items() if isinstance(value, str) and _SECRET_NAME.search(str(key))
    ]
    return own + [
        each for value in settings.values() if isinstance(value, Mapping) for each in _secrets_in(value)
    ]


def _task(folder: Path) -> tuple[str, str | None]:
    """The class to load the model with, and its task on the Hub."""
    file = folder / CONFIG_NAME
    config = json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
    architecture = (config.get("architectures") or ["AutoModel"])[0]
    for kind, auto_class, task in _TASKS:
        if architecture in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values():
            return auto_class, task
    is_bare = architecture in modeling_auto.MODEL_MAPPING_NAMES.values() or not architecture.isidentifier()
    return "AutoModel" if is_bare else architecture, None


def _config_call(manifest: Manifest) -> str | None:
    settings = Public(manifest.settings).settings
    given = [
        f"    {key}={value!r}," for key, value in settings.items() if key not in ("quant_method", "recipe")
    ]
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


def _seal(card: str) -> str:
    return _SEAL.format(hashlib.sha256(card.encode()).hexdigest()[:12])
