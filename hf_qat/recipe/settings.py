"""What a run of the recipe was asked to do."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hf_qat.data.readers.reading import Reading
from hf_qat.errors import QATError
from hf_qat.formats.public import Public
from hf_qat.formats.source import Source
from hf_qat.loading.config import QATConfig

_NOT_DECIDING = (
    "output_dir",
    "overwrite_output_dir",
    "eval_file",
    "max_perplexity",
    "max_kl",
    "push_to_hub",
    "resume_from_checkpoint",
    "hub_",
    *("report_to", "logging_", "run_name", "disable_tqdm", "ddp_timeout", "dataloader_"),
)


def _option(help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class RecipeOptions(Reading):
    """The recipe's own flags."""

    model_name_or_path: str = _option("A causal language model: a folder or a Hub id.")
    model_revision: str | None = _option("A branch, tag or commit of a model on the Hub.")
    subfolder: str | None = _option("The folder within the model's that holds it.")
    trust_remote_code: bool = _option("Run the code that comes with the model.", False)
    attn_implementation: str | None = _option("Such as eager or sdpa. By default, transformers' choice.")
    train_file: str | None = _option("A file, folder or glob. Without data, the model writes its own.")
    dataset_name: str | None = _option("A data set on the Hub or on disk, in place of --train_file.")
    dataset_config_name: str | None = _option("The data set's configuration.")
    dataset_split: str = _option("The data set's split.", "train")
    streaming: bool = _option("Download only as much of --dataset_name as is used.", False)
    eval_file: str | None = _option("Text to report scores on. It never steers the run.")
    train_tokens: int | None = _option("Distinct training tokens. The effort of every stage follows it.")
    max_minutes: float | None = _option("Sets --train_tokens to what should take this long here.")
    max_size: str | None = _option("A limit on the weight files, such as 650MB. It sets each layer's bits.")
    max_length: int | None = _option("Tokens in a row: 512, or the model's context if that is shorter.")
    objective: Literal["distill", "finetune"] = _option(
        "Keep the model as it is, or learn the data.", "distill"
    )
    teacher: str | None = _option("The float model to distil and score against. By default, the ancestor.")
    scale_learning_rate: float | None = _option("The peak rate of the scales' logarithms.")
    max_perplexity: float | None = _option("A gate: the run fails if its perplexity is higher.")
    max_kl: float | None = _option("A gate: the run fails if its KL is higher.")
    pipeline_stages: int = _option("Splits the blocks over this many processes.", 1)
    overwrite_output_dir: bool = _option("Replace the result of a run with other settings or inputs.", False)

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
        super().__post_init__()
        # --encoding may be meant for the config.
        if (flags := self.reading_flags().keys() - {"encoding"}) and not (self.has_data or self.eval_file):
            raise QATError(f"--{min(flags)} has no data to apply to: add --train_file or --dataset_name.")
        if self.objective == "finetune" and not self.has_data:
            raise QATError("--objective finetune needs data: add --train_file or --dataset_name.")
        if self.max_minutes is not None and self.train_tokens is not None:
            raise QATError("--max_minutes and --train_tokens both set the budget: keep one.")
        for name in ("max_minutes", "max_perplexity", "max_kl"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise QATError(f"--{name} {value} cannot work: use a positive number.")
        for name, least in ("train_tokens", 1), ("max_length", 2), ("pipeline_stages", 1):
            if (value := getattr(self, name)) is not None and value < least:
                raise QATError(f"--{name} {value} cannot work: use at least {least}.")

    def source(self) -> Source:
        if self.model_revision not in (None, "main") and Path(self.model_name_or_path).is_dir():
            raise QATError(
                f"{self.model_name_or_path} is a folder, which has no revisions: drop --model_revision."
            )
        return Source.open(
            self.model_name_or_path,
            self.model_revision,
            self.subfolder,
            trust_remote_code=self.trust_remote_code,
            attn_implementation=self.attn_implementation,
        )

    @property
    def has_data(self) -> bool:
        return bool(self.train_file or self.dataset_name)


@dataclass(frozen=True)
class Settings:
    options: RecipeOptions
    quantization: QATConfig
    training: dict[str, Any]
    """The `TrainingArguments` that the user gave. The recipe chooses the rest."""
    given: dict[str, Any]
    """Everything that the user gave, by flag or in YAML."""

    def deciding(self) -> dict[str, Any]:
        """The given settings that bear on the weights."""
        return {name: value for name, value in self.given.items() if not name.startswith(_NOT_DECIDING)}

    def public(self) -> dict[str, Any]:
        """The same for a file that can be shared: local paths are cut to their last part."""
        return Public(self.deciding()).settings
