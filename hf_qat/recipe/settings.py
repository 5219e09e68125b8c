"""What a run of the recipe was asked to do."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedModel

from hf_qat.data.readers.reading import Reading
from hf_qat.data.templating import Templating
from hf_qat.errors import QATError
from hf_qat.evaluation.evidence import Evidence
from hf_qat.evaluation.measure import MAX_EVAL_SAMPLES
from hf_qat.flags import flag
from hf_qat.formats.public import Public
from hf_qat.formats.source import Source
from hf_qat.loading.config import QATConfig
from hf_qat.loading.continuing import continuing

_NOT_DECIDING = (
    "output_dir",
    "overwrite_output_dir",
    *("eval_file", "max_eval_samples", "prompts", "max_new_tokens", "task"),
    "max_perplexity",
    "max_kl",
    "push_to_hub",
    "resume_from_checkpoint",
    "hub_",
    *(
        "report_to",
        "logging_",
        "run_name",
        "disable_tqdm",
        "ddp_timeout",
        "dataloader_num",
        "dataloader_p",
        "dataloader_m",
    ),
)


@dataclass
class RecipeOptions(Reading, Templating, Evidence):
    """The recipe's own flags."""

    model_name_or_path: str = flag("A causal language model: a folder or a Hub id.")
    model_revision: str | None = flag("A branch, tag or commit of a model on the Hub.")
    subfolder: str | None = flag("The folder within the model's that holds it.")
    trust_remote_code: bool = flag("Run the code that comes with the model.", False)
    attn_implementation: str | None = flag("Such as eager or sdpa. By default, transformers' choice.")
    train_file: list[str] | None = field(
        default=None, metadata={"help": "Files, folders or globs. Without data, the model writes its own."}
    )
    dataset_name: str | None = flag("A data set on the Hub or on disk, in place of --train_file.")
    dataset_config_name: str | None = flag("The data set's configuration.")
    dataset_split: str = flag("The data set's split.", "train")
    streaming: bool = flag("Download only as much of --dataset_name as is used.", False)
    eval_file: list[str] | None = field(
        default=None, metadata={"help": "Files to report scores on, one by one. They never steer the run."}
    )
    max_eval_samples: int = flag(
        "The most chats of each --eval_file to score, spread evenly.", MAX_EVAL_SAMPLES
    )
    train_tokens: int | None = flag("Distinct training tokens. The effort of every stage follows it.")
    max_minutes: float | None = flag("Sets --train_tokens to what should take this long here.")
    max_size: str | None = flag("A limit on the weight files, such as 650MB. It sets each layer's bits.")
    max_length: int | None = flag("Tokens in a row of text: 512. If it is given, it also cuts chats.")
    objective: Literal["distill", "finetune"] = flag("Keep the model as it is, or learn the data.", "distill")
    distill_weight: float = flag("The share of a fine-tune's loss that is KL from the teacher (0).")
    compare_float: bool = flag("Also run the same fine-tune in float, to show what the grid costs.", False)
    teacher: str | None = flag("The model to distil and score against, in place of the default.")
    scale_learning_rate: float | None = flag("The peak rate of the scales' logarithms.")
    max_perplexity: float | None = flag("A gate: the run fails if its perplexity is higher.")
    max_kl: float | None = flag("A gate: the run fails if its KL is higher.")
    pipeline_stages: int = flag("Splits the blocks over this many processes.", 1)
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
        if self.compare_float and self.objective != "finetune":
            raise QATError(
                "--compare_float has no fine-tune to repeat: add --objective finetune, or drop it."
            )
        if self.max_minutes is not None and self.train_tokens is not None:
            raise QATError("--max_minutes and --train_tokens both set the budget: keep one.")
        for name in ("max_minutes", "max_perplexity", "max_kl"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise QATError(f"--{name} {value} cannot work: use a positive number.")
        for name, least in ("train_tokens", 1), ("max_length", 2), ("pipeline_stages", 1):
            if (value := getattr(self, name)) is not None and value < least:
                raise QATError(f"--{name} {value} cannot work: use at least {least}.")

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
        if self.model_revision not in (None, "main") and Path(self.model_name_or_path).is_dir():
            raise QATError(
                f"{self.model_name_or_path} is a folder, which has no revisions: drop --model_revision."
            )
        source = Source.open(
            self.model_name_or_path,
            self.model_revision,
            self.subfolder,
            trust_remote_code=self.trust_remote_code,
            attn_implementation=self.attn_implementation,
        )
        return self.templated(source, learns=self.objective == "finetune")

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
    most_bits: int | None = None
    """A saved model with more bits is brought down to these, unless the user gives `bits`."""

    def starting_from(self, source: Source, skeleton: PreTrainedModel) -> "Settings":
        """A model that hf_qat saved keeps its scheme, but for the fields that are given."""
        if (saved := source.manifest) is None:
            return self
        config = self.quantization
        if self.most_bits is not None and saved.settings["bits"] > self.most_bits:
            config = QATConfig(**{"bits": self.most_bits, **config.asked()})
        config = continuing(config, saved, skeleton, remixes=bool(self.options.max_size))
        return replace(self, quantization=config)

    def deciding(self) -> dict[str, Any]:
        """The given settings that bear on the weights."""
        deciding = {name: value for name, value in self.given.items() if not name.startswith(_NOT_DECIDING)}
        if len(files := deciding.get("train_file", ())) == 1:  # as the records of earlier runs have it
            deciding["train_file"] = files[0]
        return deciding

    def public(self) -> dict[str, Any]:
        """The same for a file that can be shared: local paths are cut to their last part."""
        return Public(self.deciding()).settings
