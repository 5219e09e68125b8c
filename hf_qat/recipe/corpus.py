"""The rows of a run: read and checked first, then completed by the teacher."""

import hashlib
from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.data.cache import Rows, cached_rows, weights_digest
from hf_qat.data.documents import Documents, read_dataset, read_file
from hf_qat.data.features import FeatureReader
from hf_qat.data.openings import make_prompts
from hf_qat.data.prepared import Prepared, prepare_rows
from hf_qat.data.rows import RowPlan, held_out_rows, scoring_windows
from hf_qat.data.sampler import Sampler
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import WINDOWS
from hf_qat.kernels.device import ambient_dtype
from hf_qat.log import logger
from hf_qat.recipe.settings import RecipeOptions

_CHARACTERS_PER_PASSAGE_TOKEN = 4


class Corpus:
    """Training rows, then held-out rows. If the model is to write them, they are only prompts so far."""

    def __init__(
        self,
        options: RecipeOptions,
        tokenizer: PreTrainedTokenizerBase,
        length: int,
        tokens: int | None,
        seed: int,
    ) -> None:
        """`tokens` is the budget for training. None takes all of the user's data."""
        self._options, self._seed = options, seed
        if tokens is not None and tokens < length:
            raise QATError(f"{tokens} training tokens do not fill a row of {length}: raise --train_tokens.")
        rows = None if tokens is None else tokens // length
        self.prepared: Prepared | None = None
        if rows is not None and not options.has_data:
            self.training_rows = rows
            self._rows = make_prompts(tokenizer, rows + held_out_rows(length, rows), length, seed)
            content = f"written {seed} {hashlib.sha256(self._rows.numpy().data).hexdigest()}"
        else:
            documents = _documents(options, _CHARACTERS_PER_PASSAGE_TOKEN * length)
            plan = RowPlan(length, rows, seed, masks=options.objective == "finetune")
            self.prepared = prepared = prepare_rows(documents, tokenizer, plan)
            self.training_rows, self._rows = prepared.training.rows, prepared.tokens
            content = f"read {prepared.training.digest} {prepared.held_out.digest}"
            if options.train_tokens and rows is not None and self.training_rows < rows:
                logger.warning(
                    "%s has only %d of the %d tokens asked for.", documents.name, self.training_tokens, tokens
                )
        self.fingerprint = hashlib.sha256(f"{self.training_rows} {length} {content}".encode()).hexdigest()
        """It changes whenever the rows that a given teacher completes do."""

    @property
    def given_tokens(self) -> Tensor:
        """The user's rows, or the prompts that the model goes on from."""
        return self._rows

    @property
    def training_tokens(self) -> int:
        return self.training_rows * self._rows.shape[1]

    def announce(self) -> None:
        amount = f"{self.training_tokens:,} tokens"
        if self.prepared is None:
            logger.info("Distilling on %s that the model writes itself.", amount)
            return
        if self._options.objective == "distill":
            logger.info("Distilling on %s of your data. To learn the data, use --objective finetune.", amount)
        else:
            replies = f", learning the {self.prepared.training.learned:,} in its replies"
            logger.info(
                "Fine-tuning on %s of your data%s.", amount, replies * (self.prepared.mask is not None)
            )
        for name, facts in islice(self.prepared.tally.sources.items(), 1):
            logger.info("Read %s as %s. `hf-qat data` shows more.", name, ", ".join(facts))
        for event in self.prepared.tally.events():
            logger.warning("%s.", event)

    def complete(
        self,
        teacher: PreTrainedModel,
        share: tuple[int, int] = (0, 1),
        wait: Callable[[], object] = lambda: None,
        identity: str | None = None,
    ) -> tuple[Rows, Rows]:
        """The training and held-out rows, with the teacher's features if the objective needs them.

        Processes that see one cache folder each give their (rank, world) as `share`, and a barrier as `wait`.
        An `identity` stands for the teacher's weights, which are hashed otherwise.
        """
        if self.prepared is not None and self._options.objective == "finetune":
            return Rows(self._rows, self.prepared.mask).split_at(self.training_rows)
        device, config = teacher.device, teacher.config
        code = (
            type(teacher).__module__,
            config._attn_implementation,
        )  # a model's own is named for its contents
        model = (identity or weights_digest(teacher), config.to_json_string(), code)
        arithmetic = (device.type, teacher.dtype, ambient_dtype(device), torch.__version__)
        maker = (
            FeatureReader(teacher, self._rows) if self.prepared else Sampler(teacher, self._rows, self._seed)
        )
        rows = cached_rows(repr((self.fingerprint, model, arithmetic)), len(self._rows), maker, share, wait)
        return rows.split_at(self.training_rows)


def evaluation_rows(options: RecipeOptions, tokenizer: PreTrainedTokenizerBase, length: int) -> Tensor | None:
    if not options.eval_file:
        return None
    return scoring_windows(read_file(options.eval_file, options), tokenizer, length, WINDOWS)


def _documents(options: RecipeOptions, passage_characters: int) -> Documents:
    if options.train_file:
        return read_file(options.train_file, options, passage_characters)
    name, config, split = str(options.dataset_name), options.dataset_config_name, options.dataset_split
    return read_dataset(name, config, split, options, passage_characters, options.streaming)
