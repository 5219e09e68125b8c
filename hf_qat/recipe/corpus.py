"""The rows of a run: read and checked first, then completed by the teacher."""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.data.cache import Rows, cached_rows
from hf_qat.data.documents import read_dataset, read_file
from hf_qat.data.rows import held_out_rows, scoring_windows, split_into_rows
from hf_qat.data.sampler import make_prompts, sample
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import WINDOWS
from hf_qat.kernels.device import ambient_dtype
from hf_qat.layers.head import HeadSplit
from hf_qat.log import logger, progress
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
        if rows is not None and not options.has_data:
            self.training_rows = rows
            self._rows = make_prompts(tokenizer, rows + held_out_rows(length, rows), length, seed)
            return

        if options.train_file:
            documents = read_file(
                options.train_file, options.text_column, _CHARACTERS_PER_PASSAGE_TOKEN * length
            )
        else:
            name = str(options.dataset_name)
            documents = read_dataset(
                name, options.dataset_config_name, options.dataset_split, options.text_column
            )
        training, held_out = split_into_rows(documents, tokenizer, length, rows, seed)
        self.training_rows, self._rows = len(training), torch.cat([training, held_out])
        if options.train_tokens and rows is not None and len(training) < rows:
            logger.warning(
                "%s has only %d of the %d tokens asked for.", documents.name, training.numel(), tokens
            )

    @property
    def training_tokens(self) -> int:
        return self.training_rows * self._rows.shape[1]

    def announce(self) -> None:
        amount = f"{self.training_tokens:,} tokens"
        if not self._options.has_data:
            logger.info("Distilling on %s that the model writes itself.", amount)
        elif self._options.objective == "distill":
            logger.info("Distilling on %s of your data. To learn the data, use --objective finetune.", amount)
        else:
            logger.info("Fine-tuning on %s of your data.", amount)

    def complete(self, teacher: PreTrainedModel) -> tuple[Rows, Rows]:
        """The training and held-out rows, with the teacher's features if the objective needs them."""
        dtype = ambient_dtype(teacher.device)
        if self._options.objective == "finetune":
            rows = Rows(self._rows)
        elif self._options.has_data:
            rows = cached_rows(teacher, self._rows, f"read {dtype}", lambda: _features(teacher, self._rows))
        else:
            variant = f"written {dtype} {self._seed}"
            rows = cached_rows(teacher, self._rows, variant, lambda: sample(teacher, self._rows, self._seed))
        return rows.split_at(self.training_rows)


def evaluation_rows(options: RecipeOptions, tokenizer: PreTrainedTokenizerBase, length: int) -> Tensor | None:
    if not options.eval_file:
        return None
    return scoring_windows(
        read_file(options.eval_file, options.text_column, 1 << 16), tokenizer, length, WINDOWS
    )


@torch.no_grad()
def _features(teacher: PreTrainedModel, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    split = HeadSplit(teacher)
    for batch in progress(rows.split(max(1, 1024 // rows.shape[1])), "Running the teacher", "batch"):
        yield batch, split.run(teacher, {"input_ids": batch.to(teacher.device), "use_cache": False})[0]
