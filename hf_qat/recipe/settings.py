"""What a run of the recipe is asked to do, and how that is read from flags and a YAML file."""

import argparse
import difflib
import inspect
import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NoReturn

from transformers import HfArgumentParser, PreTrainedModel, TrainingArguments
from transformers.hf_argparser import string_to_bool

from hf_qat.calibration.mixed_precision import parse_size
from hf_qat.data.config_file import read_config, read_value
from hf_qat.data.readers.reading import Reading
from hf_qat.data.templating import Templating
from hf_qat.errors import QATError
from hf_qat.evaluation.evidence import Evidence
from hf_qat.evaluation.measure import MAX_EVAL_SAMPLES
from hf_qat.flags import flag, list_flag
from hf_qat.grids.scheme import MIXED, NAMED_GRIDS
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.integrations.transformers.continuing import continuing
from hf_qat.kernels.device import RUNTIME_BYTES
from hf_qat.serialization.redaction import Redactor
from hf_qat.serialization.source import Source
from hf_qat.targets.gguf.target import GGUF
from hf_qat.targets.table import TRAINING_TARGETS

_NOT_DECIDING = (
    *("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "push_to_hub", "hub_"),
    *("eval_file", "max_eval_samples", "prompts", "max_new_tokens", "task", "max_perplexity", "max_kl"),
    *("report_to", "logging_", "run_name", "disable_tqdm", "ddp_timeout", "device_memory"),
    *("dataloader_num", "dataloader_p", "dataloader_m"),
)
"""The starts of the flags that may change when a run is resumed. What memory decides is kept in `Setup`."""
NEEDING_TRAINING = (
    *(
        "max_steps",
        "learning_rate",
        "scale_learning_rate",
        "lr_scheduler_type",
        "warmup_steps",
        "weight_decay",
    ),
    *("save_steps", "eval_steps", "load_best_model_at_end", "resume_from_checkpoint"),
)
# A flag on one side displaces the other side, where that comes from a config or a script's defaults.
_ALTERNATIVES = [
    ({"train_file"}, {"dataset_name", "dataset_config_name", "dataset_split", "streaming"}),
    ({"train_tokens"}, {"max_minutes"}),
    ({"text_column"}, {"prompt_column", "completion_column"}),
]
_OPTIONAL = ("embedding_bits", "conv_bits", "activations", "modules_to_not_convert")
"""The word "none" takes these fields off a saved model's scheme."""
_SHOWN_TRAINING_FLAGS = ("output_dir", "push_to_hub", "hub_model_id")


@dataclass
class SourceFlags:
    """The flags that say how a model is opened, in every command that opens one."""

    model_revision: str | None = flag("A branch, tag or commit of a model on the Hub.")
    subfolder: str | None = flag("The folder within the model's that holds it.")
    trust_remote_code: bool = flag("Run the code that comes with the model.", False)
    attn_implementation: str | None = flag("Such as eager or sdpa. By default, transformers' choice.")

    def open(self, name: str) -> Source:
        if self.model_revision not in (None, "main") and Path(name).is_dir():
            raise QATError(f"{name} is a folder, which has no revisions: drop --model_revision.")
        return Source.open(
            name,
            self.model_revision,
            self.subfolder,
            trust_remote_code=self.trust_remote_code,
            attn_implementation=self.attn_implementation,
        )


@dataclass
class RecipeOptions(SourceFlags, Reading, Templating, Evidence):
    """The flags that belong to neither `QATConfig` nor `TrainingArguments`."""

    model_name_or_path: str = flag("A causal language model: a folder or a Hub id.")
    train_file: list[str] | None = list_flag("Files, folders or globs. By default, the model writes data.")  # noqa: RUF009
    dataset_name: str | None = flag("A data set on the Hub or on disk, in place of --train_file.")
    dataset_config_name: str | None = flag("The data set's configuration.")
    dataset_split: str = flag("The data set's split.", "train")
    streaming: bool = flag("Download only as much of --dataset_name as is used.", False)
    eval_file: list[str] | None = list_flag("Files to report scores on. They never steer the run.")  # noqa: RUF009
    max_eval_samples: int = flag(
        "The most chats of each --eval_file to score, spread evenly.", MAX_EVAL_SAMPLES
    )
    train_tokens: int | None = flag("The whole budget of distinct tokens, for calibration and training.")
    calibration_tokens: int | None = flag("The part for calibration. Distillation then trains on the rest.")
    cache_teacher: bool | None = flag("false runs the teacher beside the student, as a full disk does.")
    max_minutes: float | None = flag("Sets --train_tokens to what should take this long here.")
    max_size: str | None = flag("A limit on the weights or the GGUF file, such as 650MB. It mixes bits.")
    max_length: int | None = flag("Tokens in a sequence of text: 512. If it is given, it also cuts chats.")
    objective: Literal["distill", "finetune"] = flag("Keep the model as it is, or learn the data.", "distill")
    distill_weight: float = flag("The share of a fine-tune's loss that is KL from the teacher (0).")
    compare_float: bool = flag("Also run the same fine-tune in float, to show what the grid costs.", False)
    teacher: str | None = flag("The model to distil and score against, in place of the default.")
    scale_learning_rate: float | None = flag("The peak rate of the scales' logarithms.")
    max_perplexity: float | None = flag("A gate: the run fails if its perplexity is higher.")
    max_kl: float | None = flag("A gate: the run fails if its KL is higher.")
    pipeline_stages: int = flag("Splits the blocks over this many processes.", 1)
    device_memory: str | None = flag(
        "What the run may use of a device, such as 24GiB. By default, all that is free."
    )
    overwrite_output_dir: bool = flag("Replace the result of a run with other settings or inputs.", False)

    def __post_init__(self) -> None:
        if not self.model_name_or_path:
            raise QATError("No model is named: pass --model_name_or_path with a folder or a Hub id.")
        if self.train_file and self.dataset_name:
            raise QATError("--train_file and --dataset_name are both given: keep one.")
        if not self.dataset_name and (
            self.dataset_config_name or self.dataset_split != "train" or self.streaming
        ):
            raise QATError(
                "--dataset_config_name, --dataset_split and --streaming need --dataset_name: add it."
            )
        Reading.__post_init__(self)
        Evidence.__post_init__(self)
        # --encoding may be meant for the config.
        if (flags := self.reading_flags().keys() - {"encoding"}) and not (
            self.has_data or self.eval_file or self.prompts
        ):
            raise QATError(f"--{min(flags)} has no data to apply to: add --train_file or --dataset_name.")
        if self.objective == "finetune" and not self.has_data:
            raise QATError("--objective finetune needs data: add --train_file or --dataset_name.")
        self._settle_distill_weight()
        if self.memory_limit is not None and self.memory_limit < RUNTIME_BYTES:
            raise QATError(f"--device_memory {self.device_memory} is too little: give a size such as 24GiB.")
        if self.compare_float and self.objective != "finetune":
            raise QATError(
                "--compare_float has no fine-tune to repeat: add --objective finetune, or drop it."
            )
        if self.max_minutes is not None and self.train_tokens is not None:
            raise QATError("--max_minutes and --train_tokens both set the budget: keep one.")
        if self.train_tokens and (self.calibration_tokens or 0) > self.train_tokens:
            raise QATError("--calibration_tokens is a part of --train_tokens: lower it, or raise the budget.")
        if self.cache_teacher is not None and not self.distill_weight:
            raise QATError("--cache_teacher has no teacher to apply to: add --distill_weight, or drop it.")

    @property
    def memory_limit(self) -> int | None:
        return None if self.device_memory is None else parse_size(self.device_memory, "--device_memory")

    def _settle_distill_weight(self) -> None:
        distils = self.objective == "distill"
        if self.distill_weight is None:
            self.distill_weight = float(distils)
        if distils != (self.distill_weight == 1):
            fix = "--objective finetune" if distils else "a number below 1, or --objective distill"
            raise QATError(
                f"--distill_weight {self.distill_weight:g} does not suit {self.objective}: use {fix}."
            )

    def source(self) -> Source:
        return self.templated(self.open(self.model_name_or_path), learns=self.objective == "finetune")

    @property
    def has_data(self) -> bool:
        return bool(self.train_file or self.dataset_name)


@dataclass(frozen=True)
class Settings:
    """The parsed flags of a run, sorted by what takes them."""

    options: RecipeOptions
    quantization: QATConfig
    training: dict[str, Any]
    """The `TrainingArguments` that the user gave. The recipe chooses the rest."""
    given: dict[str, Any]
    """Everything that the user gave, by flag or in YAML."""
    most_bits: int | None = None
    """A saved model with more bits is brought down to these, unless the user gives `bits` or a `grid`."""

    def starting_from(self, source: Source, skeleton: PreTrainedModel) -> "Settings":
        """The settings for this model: one that hf_qat saved keeps its scheme where no flag is given."""
        config = self.quantization
        if (saved := source.manifest) is not None:
            if self.most_bits and saved.settings["bits"] > self.most_bits and config.grid not in NAMED_GRIDS:
                config = QATConfig(**{"bits": self.most_bits, **config.asked()})
            config = continuing(config, saved, skeleton, remixes=bool(self.options.max_size))
        if config.grid == MIXED:  # it is mixed for the sake of that file, whose size --max_size limits
            config = config.replace(target=[*config.target, GGUF.name])
        return replace(self, quantization=config)

    def deciding(self) -> dict[str, Any]:
        """The given settings that bear on the weights."""
        deciding = {name: value for name, value in self.given.items() if not name.startswith(_NOT_DECIDING)}
        if len(files := deciding.get("train_file", ())) == 1:  # records hold a single file as a string
            deciding["train_file"] = files[0]
        return deciding

    def public(self) -> dict[str, Any]:
        """The deciding settings for a file that can be shared: local paths are cut to their last part."""
        return Redactor(self.deciding()).settings


def parse_settings(
    argv: Sequence[str] | None = None, most_bits: int | None = None, **defaults: Any
) -> Settings:
    """Reads the recipe's flags. They win over the `--config` file, and that over a script's own `defaults`.

    Without `--bits`, a saved model keeps its own, unless they are more than `most_bits`.
    """
    parser = _make_parser()
    given = parser.read_flags(sys.argv[1:] if argv is None else argv)
    if (path := given.pop("config", None)) is not None:
        given = _merge(parser.read_file(path, given.get("encoding")), given)
    given = _merge(defaults, given)
    _check_bounds(given)
    if given.get("distill_weight", 1) < 1:
        given.setdefault("objective", "finetune")

    def among(names: Iterable[str]) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    options = RecipeOptions(**among(field.name for field in fields(RecipeOptions)))
    scheme = among(inspect.signature(QATConfig).parameters)
    scheme |= {name: None for name in _OPTIONAL if scheme.get(name) in ("none", ["none"])}
    quantization = QATConfig(**scheme)
    if given.get("num_train_epochs") == 0 and (
        unused := [name for name in NEEDING_TRAINING if given.get(name)]
    ):
        raise QATError(
            f"--{unused[0]} has no effect with --num_train_epochs 0, which only calibrates: drop one."
        )
    if given.get("num_train_epochs") == 0 and options.objective == "finetune":
        raise QATError("With --num_train_epochs 0 a fine-tune would learn nothing: use 1 or more.")
    if not given.get("output_dir"):
        raise QATError("No output folder is named: pass --output_dir.")
    training = among(field.name for field in fields(TrainingArguments))
    return Settings(options, quantization, training, given, most_bits)


def _merge(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    sides = [*_ALTERNATIVES, *(pair[::-1] for pair in _ALTERNATIVES)]
    displaced = {name for ours, theirs in sides if any(map(stronger.get, ours)) for name in theirs}
    return {**{name: value for name, value in weaker.items() if name not in displaced}, **stronger}


class _Parser(HfArgumentParser):
    """Its result holds only the flags that were given, and its errors are one line."""

    def __init__(self, **options: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}
        self._hidden = {each.name for each in fields(TrainingArguments)} - set(_SHOWN_TRAINING_FLAGS)
        super().__init__((RecipeOptions, TrainingArguments), **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **{**options, "default": argparse.SUPPRESS})
        if action.type in (int, string_to_bool):
            action.type = _whole_number if action.type is int else _truth
        if action.dest in self._hidden:
            action.help = argparse.SUPPRESS
        if action.dest not in ("help", "config"):
            self.flags.setdefault(action.dest, action)
        return action

    def error(self, message: str) -> NoReturn:
        raise QATError(f"{' '.join(message.split())}: see --help.")

    def read_flags(self, argv: Sequence[str]) -> dict[str, Any]:
        if empty := [word for word in argv if word.endswith("=--")]:  # argparse would make it an empty list
            raise QATError(f"{empty[0]!r} has no value: give one.")
        given, unknown = self.parse_known_args(argv)
        if unknown:
            name = unknown[0].partition("=")[0]
            raise QATError(f"{name} is not a flag: {self._suggestion(name.lstrip('-'), '--')}.")
        return vars(given)

    def read_file(self, path: str, encoding: str | None) -> dict[str, Any]:
        """A config's values go through the flags' converters, so `1e-5` means the same in both places."""
        given = {}
        for key, place, value in read_config(path, encoding):
            if key not in self.flags:
                raise QATError(f"{place} has the unknown key {key[:60]!r}: {self._suggestion(key[:60], '')}.")
            if value == []:
                continue
            takes_list = self.flags[key].nargs == "+"
            if isinstance(value, list) and not takes_list:
                raise QATError(f"{place} gives {key} a list: write one value.")
            words = [value] if isinstance(value, str) else value
            try:
                values = [self.read_flags([f"--{key}={word}"])[key] for word in words]
            except QATError as error:
                raise QATError(f"In {place}, {error}") from error
            given[key] = [item for each in values for item in each] if takes_list else values[0]
        return given

    def _suggestion(self, name: str, prefix: str) -> str:
        close = difflib.get_close_matches(name, self.flags, n=1)
        return f"use {prefix}{close[0]} if you meant that, or see --help" if close else "see --help"


def _make_parser() -> _Parser:
    parser = _Parser(
        description="Calibrates, trains and packs a causal language model.",
        usage="%(prog)s --model_name_or_path MODEL --output_dir FOLDER [--config FILE] [options]",
        epilog="Any other field of transformers.TrainingArguments is a flag too, such as --learning_rate.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--config", help="A YAML file whose keys are these flags.")
    add(
        "--grid",
        help=f"int, which --bits shapes; gguf, a mix of llama.cpp's types; or {', '.join(NAMED_GRIDS)}.",
    )
    add("--bits", type=int, help="2, 3, 4, 5, 6 or 8.")
    add("--group_size", type=_number_or_word, help="Inputs to a scale, -1 for all, or auto.")
    add("--symmetric", type=string_to_bool, nargs="?", const=True, help="false adds zero points.")
    add("--signed_scales", type=_truth_or_auto, nargs="?", const=True, help="true, false or auto.")
    add("--embedding_bits", type=_number_or_word, help="For the embeddings and the head, or none.")
    add("--modules_to_not_convert", nargs="+", help="Names or globs to leave in float.")
    add("--overrides", type=_mapping, help="""Such as '{"down_proj": {"bits": 8}}'.""")
    add("--conv_bits", type=_number_or_word, help="Bits for Conv1d and Conv2d layers.")
    add("--activations", help="int8, int8-static, fp4 or none.")
    add("--observer", help="For int8-static: min-max, moving-average, percentile or mse.")
    add("--target", nargs="+", help=f"{', '.join(TRAINING_TARGETS)}: checked first, and exported last.")
    add("--train_mode", help="full, lora or scales. By default, the first that fits in memory.")
    add("--lora_rank", type=int, help="The rank of the update in lora mode.")
    return parser


def _whole_number(text: str) -> int:
    """Budgets are often written as `1e6`, and programs write `4.0`."""
    if re.fullmatch(r"\s*[-+]?\d[\d_]{0,24}(\.0|(\.\d{1,9})?[eE]\+?\d\d?)?\s*", text):
        number = Decimal(text)
        if number == int(number):
            return int(number)
    raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a whole number, such as 4, 65536 or 1e6")


def _truth(text: str) -> bool:
    word = text.strip().lower()
    return word == "on" if word in ("on", "off") else string_to_bool(word)


def _truth_or_auto(text: str) -> bool | str:
    return "auto" if text.strip().lower() == "auto" else _truth(text)


def _number_or_word(text: str) -> int | str:
    return text.strip().lower() if text.strip().isalpha() else _whole_number(text)


def _mapping(text: str) -> Any:
    try:
        return read_value(text, "the value")
    except QATError as error:
        raise argparse.ArgumentTypeError(str(error).rpartition(": ")[0]) from error


_Bounds = tuple[float, float, str]
"""A flag's least and greatest value, and those in words."""


def _between(least: float, most: float) -> _Bounds:
    return least, most, f"a number from {least:,} to {most:,}"


def _positive(most: float) -> _Bounds:
    return math.ulp(0), most, f"a positive number up to {most:,}"


_COUNT = 10**9
_RATE = 1e30
"""A ruinous learning rate only loses the training, but Adam's step has to fit in fp32."""
_BOUNDS: dict[tuple[str, ...], _Bounds] = {
    ("seed", "data_seed"): _between(0, 2**32 - 1),
    ("train_tokens", "calibration_tokens"): _positive(10**15),
    ("max_minutes",): _positive(365 * 24 * 60),
    ("max_length",): _between(2, _COUNT),
    ("max_perplexity", "max_kl"): (math.ulp(0), sys.float_info.max, "a positive number"),
    ("distill_weight", "label_smoothing_factor"): _between(0, 1),
    ("max_eval_samples", "max_new_tokens", "task_limit", "pipeline_stages"): _positive(_COUNT),
    ("max_steps", "eval_accumulation_steps", "ddp_timeout"): _positive(_COUNT),
    ("num_train_epochs",): _between(0, 10**6),
    ("gradient_accumulation_steps", "ddp_bucket_cap_mb"): _positive(10**6),
    ("per_device_train_batch_size", "per_device_eval_batch_size"): _positive(10**6),
    ("learning_rate",): (math.ulp(0), _RATE, f"a positive number up to {_RATE:g}"),
    ("scale_learning_rate",): (0, _RATE, f"zero or a positive number up to {_RATE:g}"),
    ("adam_beta1", "adam_beta2"): (0, math.nextafter(1, 0), "a number from 0 to below 1"),
    ("adam_epsilon",): _between(1e-30, 1),  # less is zero in fp32, and a weight with no gradient gets 0 / 0
    ("max_grad_norm",): (0, math.inf, "a positive number, or 0 for no clipping"),
    ("dataloader_num_workers",): _between(0, 256),
    ("dataloader_prefetch_factor",): _positive(1024),
    ("warmup_steps", "weight_decay", "neftune_noise_alpha"): _between(0, _COUNT),
    ("logging_steps", "eval_steps", "eval_delay", "save_steps", "save_total_limit"): _between(0, 10**15),
}


def _check_bounds(given: dict[str, Any]) -> None:
    for names, (least, most, advice) in _BOUNDS.items():
        for name in names:
            value = given.get(name)
            is_unset = value is None or (name, value) == ("max_steps", -1)
            if not (is_unset or least <= given[name] <= most):
                raise QATError(f"--{name} {value} cannot work: use {advice}.")
