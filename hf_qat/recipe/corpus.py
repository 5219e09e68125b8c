"""The rows of a run: read and checked first, then completed by the teacher."""

import hashlib
from collections.abc import Callable
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.data.cache import Rows, cached_rows, weights_digest
from hf_qat.data.documents import Documents, read_dataset, read_files
from hf_qat.data.features import FeatureReader
from hf_qat.data.holding_out import held_out_rows
from hf_qat.data.openings import make_prompts
from hf_qat.data.prepared import Prepared, prepare_rows
from hf_qat.data.rows import RowPlan
from hf_qat.data.sampler import Sampler
from hf_qat.data.tokenizing import Tokenized
from hf_qat.errors import QATError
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
        context: int | None = None,
    ) -> None:
        """`tokens` is the budget for training, and None takes all of the user's data.

        Rows of plain text have `length` tokens, and examples as many as they need, up to the `context`.
        """
        self._options, self._seed, self.budget = options, seed, tokens
        if tokens is not None and tokens < length:
            raise QATError(f"{tokens} training tokens do not fill a row of {length}: raise --train_tokens.")
        self.prepared: Prepared | None = None
        if tokens is not None and not options.has_data:
            self.training_rows = rows = tokens // length
            self._prompts = make_prompts(tokenizer, rows + held_out_rows(length, rows), length, seed)
            self._rows = Rows.full(self._prompts)
            content = f"written {seed} {hashlib.sha256(self._prompts.numpy().data).hexdigest()}"
        else:
            learns = options.objective == "finetune"
            documents = _documents(options, _CHARACTERS_PER_PASSAGE_TOKEN * length, learns)
            plan = RowPlan(length, tokens, seed, learns, options.max_length, context)
            self.prepared = prepared = prepare_rows(documents, tokenizer, plan)
            self.training_rows, self._rows = prepared.training.rows, prepared.rows
            content = f"read {prepared.training.digest} {prepared.held_out.digest}"
            if (
                options.train_tokens
                and prepared.is_all
                and self.training_tokens <= options.train_tokens - length
            ):
                logger.warning(
                    "%s has only %d of the %d tokens asked for.", documents.name, self.training_tokens, tokens
                )
        self.fingerprint = hashlib.sha256(f"{self.training_rows} {length} {content}".encode()).hexdigest()
        """It changes whenever the rows that a given teacher completes do."""

    @property
    def given_tokens(self) -> Tensor:
        """The user's rows, or the prompts that the model goes on from."""
        return self._rows.tokens

    @property
    def training_tokens(self) -> int:
        return int(self._rows.bounds[self.training_rows])

    def held_out_sequences(self, held_out: Rows) -> list[Tokenized]:
        """What is scored: the rows of plain text, which the model may have written, then whole examples."""
        texts = len(held_out) if self.prepared is None else self.prepared.held_out.texts
        rows = [Tokenized(held_out[index]["input_ids"].int().numpy(), None, "") for index in range(texts)]
        return rows if self.prepared is None else rows + self.prepared.held_out_examples

    def shortfall(self) -> str | None:
        """What the budget keeps a fine-tune from learning."""
        prepared = self.prepared
        if prepared is None or self._options.objective == "distill" or self.budget is None:
            return None
        read = sum(prepared.lengths.values())
        rest = "the other documents" if prepared.size is None else f"up to {prepared.size - read:,} documents"
        parts = [f"{rest}, which are not tokenized"] * (not prepared.is_all)
        parts += [f"{prepared.left_over:,} tokens of the {read:,} that were read"] * (prepared.left_over > 1)
        if not parts:
            return None
        flag = "--train_tokens" if self._options.max_minutes is None else "--max_minutes"
        return f"The budget leaves out {', and '.join(parts)}: drop {flag} to learn all of the data."

    def announce(self) -> None:
        amount = f"{self.training_tokens:,} tokens"
        if self.prepared is None:
            logger.info("Distilling on %s that the model writes itself.", amount)
            return
        if self._options.objective == "distill":
            logger.info("Distilling on %s of your data. To learn the data, use --objective finetune.", amount)
        else:
            training = self.prepared.training
            replies = f", learning {training.learned:,} of them and no prompts" * (
                training.texts < training.rows
            )
            logger.info("Fine-tuning on %s of your data%s.", amount, replies)
        if shortfall := self.shortfall():
            logger.warning("%s", shortfall)
        for name, facts in islice(self.prepared.tally.sources.items(), 1):
            logger.info("Read %s as %s. `hf-qat data` shows more.", name, ", ".join(facts))
        self.prepared.tally.log()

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
        if self._options.distill_weight == 0:
            return self._rows.split_at(self.training_rows)
        device, config = teacher.device, teacher.config
        code = (
            type(teacher).__module__,
            config._attn_implementation,
        )  # a model's own is named for its contents
        model = (identity or weights_digest(teacher), config.to_json_string(), code)
        arithmetic = (device.type, teacher.dtype, ambient_dtype(device), torch.__version__)
        maker = (
            FeatureReader(teacher, self._rows)
            if self.prepared
            else Sampler(teacher, self._prompts, self._seed)
        )
        rows = cached_rows(repr((self.fingerprint, model, arithmetic)), self._rows, maker, share, wait)
        return rows.split_at(self.training_rows)


def _documents(options: RecipeOptions, passage_characters: int, learns: bool) -> Documents:
    if options.train_file:
        return read_files(options.train_file, options, passage_characters, learns)
    name, config, split = str(options.dataset_name), options.dataset_config_name, options.dataset_split
    return read_dataset(name, config, split, options, passage_characters, options.streaming, learns)
