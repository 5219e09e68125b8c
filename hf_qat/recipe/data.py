"""A run's data: its budget of tokens, and its training and held-out sequences with the teacher's outputs."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_qat.data.documents import Documents, read_dataset, read_files
from hf_qat.data.openings import make_prompts
from hf_qat.data.pool import SequencePlan, held_out_count
from hf_qat.data.prepared import Prepared, prepare_sequences
from hf_qat.data.sampler import Sampler
from hf_qat.data.sequences import Sequences
from hf_qat.data.teacher_cache import (
    HiddenStateReader,
    LiveHiddenStates,
    weights_digest,
    with_teacher_outputs,
)
from hf_qat.data.tokenizing import Tokenized
from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import WINDOW_LENGTH, shared_context
from hf_qat.integrations.private_names import attention_implementation
from hf_qat.kernels.device import ambient_dtype
from hf_qat.log import logger
from hf_qat.recipe.budget import calibration_tokens
from hf_qat.recipe.settings import RecipeOptions

_CHARACTERS_PER_PASSAGE_TOKEN = 4


def sequence_length(model: PreTrainedModel, wanted: int | None) -> int:
    """The tokens in a sequence of plain text: `--max_length`, or a default within the model's context."""
    limit = shared_context(model)
    if wanted is not None and limit is not None and wanted > limit:
        raise QATError(
            f"--max_length {wanted} is beyond the context of {model.name_or_path}: use at most {limit}."
        )
    return wanted or min(WINDOW_LENGTH, limit or WINDOW_LENGTH)


@dataclass(frozen=True)
class Corpus:
    """A run's sequences before the teacher has seen them: those for training, then the held-out ones."""

    options: RecipeOptions
    seed: int
    budget: int | None
    sequences: Sequences
    """The user's data, or the prompts from which the model writes its own."""
    training_count: int
    prepared: Prepared | None
    """What is known about the user's data. None if the model writes its own."""
    fingerprint: str
    """It changes whenever the sequences that a given teacher completes do."""

    @property
    def training_tokens(self) -> int:
        return int(self.sequences.bounds[self.training_count])

    def set_aside(self, processes: int) -> int:
        """How many sequences are left to calibration alone. It is 0 unless training gets fresh ones."""
        wanted = calibration_tokens(self.options, self.training_tokens)
        count = max(processes, int(torch.searchsorted(self.sequences.bounds, wanted)))
        return (
            count if self.options.objective == "distill" and count + processes <= self.training_count else 0
        )

    def complete(
        self,
        teacher: PreTrainedModel,
        share: tuple[int, int] = (0, 1),
        wait: Callable[[], object] = lambda: None,
        identity: str | None = None,
        is_live: bool = False,
    ) -> tuple[Sequences, Sequences]:
        """The training and held-out sequences, with the teacher's hidden states if the loss needs them.

        Processes that see one cache folder each give their (rank, world) as `share`, and a barrier as `wait`.
        An `identity` stands for the teacher's weights, which are hashed otherwise. If the teacher `is_live`,
        only the held-out states are cached, and the others are `LiveHiddenStates`.
        """
        if self.options.distill_weight == 0:
            return self.sequences.split_at(self.training_count)
        device, config = teacher.device, teacher.config
        # The module of a model's own code is named for its contents.
        code = type(teacher).__module__, attention_implementation(config)
        model = (identity or weights_digest(teacher), config.to_json_string(), code)
        arithmetic = (device.type, teacher.dtype, ambient_dtype(device), torch.__version__)
        key, count = repr((self.fingerprint, model, arithmetic)) + " live" * is_live, self.training_count
        if self.prepared is None:
            sampler = Sampler(teacher, self.sequences.tokens.view(-1, self.sequences.length), self.seed)
            written = with_teacher_outputs(key, self.sequences, sampler, share, wait, count * is_live)
            training, held_out = written.split_at(count)
        elif is_live:
            training, held_out = self.sequences.split_at(count)
            held_out = replace(held_out, offset=0)
            held_out = with_teacher_outputs(key, held_out, HiddenStateReader(teacher, held_out), share, wait)
        else:
            reader = HiddenStateReader(teacher, self.sequences)
            training, held_out = with_teacher_outputs(key, self.sequences, reader, share, wait).split_at(
                count
            )
        if is_live:
            training = replace(
                training, hidden_states=LiveHiddenStates(replace(training, hidden_states=None))
            )
        return training, held_out


def read_corpus(
    options: RecipeOptions,
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    tokens: int | None,
    seed: int,
    context: int | None = None,
) -> Corpus:
    """Reads and checks the user's data, or makes prompts without any. `tokens` is the training budget.

    Sequences of plain text have `length` tokens, and examples as many as they need, up to the `context`.
    """
    if tokens is not None and tokens < length:
        raise QATError(f"{tokens} training tokens do not fill a sequence of {length}: raise --train_tokens.")
    if tokens is not None and not options.has_data:
        prepared, count = None, tokens // length
        prompts = make_prompts(tokenizer, count + held_out_count(length, count), length, seed)
        sequences = Sequences.full(prompts)
        content = f"written {seed} {hashlib.sha256(prompts.numpy().data).hexdigest()}"
    else:
        learns = options.objective == "finetune"
        documents = _documents(options, _CHARACTERS_PER_PASSAGE_TOKEN * length, learns)
        plan = SequencePlan(length, tokens, seed, learns, options.max_length, context)
        prepared = prepare_sequences(documents, tokenizer, plan)
        count, sequences = prepared.training.sequences, prepared.sequences
        content = f"read {prepared.training.digest} {prepared.held_out.digest}"
        found = int(sequences.bounds[count])
        if options.train_tokens and prepared.is_all and found <= options.train_tokens - length:
            logger.warning("%s has only %d of the %d tokens asked for.", documents.name, found, tokens)
    fingerprint = hashlib.sha256(f"{count} {length} {content}".encode()).hexdigest()
    return Corpus(options, seed, tokens, sequences, count, prepared, fingerprint)


def held_out_sequences(corpus: Corpus, held_out: Sequences) -> list[Tokenized]:
    """What model selection scores: plain text, which the model may have written, then whole examples."""
    count = len(held_out) if corpus.prepared is None else corpus.prepared.held_out.texts
    text = [Tokenized(held_out[index]["input_ids"].int().numpy(), None, "") for index in range(count)]
    return text if corpus.prepared is None else text + corpus.prepared.held_out_examples


def unused_data(corpus: Corpus) -> str | None:
    """A warning about the data that the budget keeps a fine-tune from learning, if there is any."""
    prepared = corpus.prepared
    if prepared is None or corpus.options.objective == "distill" or corpus.budget is None:
        return None
    read = sum(prepared.lengths.values())
    rest = "the other documents" if prepared.size is None else f"up to {prepared.size - read:,} documents"
    parts = [f"{rest}, which are not tokenized"] * (not prepared.is_all)
    parts += [f"{prepared.left_over:,} tokens of the {read:,} that were read"] * (prepared.left_over > 1)
    if not parts:
        return None
    flag = "--train_tokens" if corpus.options.max_minutes is None else "--max_minutes"
    return f"The budget leaves out {', and '.join(parts)}: drop {flag} to learn all of the data."


def announce_corpus(corpus: Corpus, set_aside: int = 0) -> None:
    amount = f"{corpus.training_tokens:,} tokens"
    if first := int(corpus.sequences.bounds[set_aside]):
        amount += f" ({first:,} to calibrate, and {corpus.training_tokens - first:,} others to train)"
    if corpus.prepared is None:
        logger.info("Distilling on %s that the model writes itself.", amount)
        return
    if corpus.options.objective == "distill":
        logger.info("Distilling on %s of your data. To learn the data, use --objective finetune.", amount)
    else:
        training = corpus.prepared.training
        has_chats = training.texts < training.sequences
        replies = f", learning {training.learned:,} of them and no prompts" * has_chats
        logger.info("Fine-tuning on %s of your data%s.", amount, replies)
    if unused := unused_data(corpus):
        logger.warning("%s", unused)
    for name, facts in islice(corpus.prepared.tally.sources.items(), 1):
        logger.info("Read %s as %s. `hf-qat data` shows more.", name, ", ".join(facts))
    corpus.prepared.tally.log()


def _documents(options: RecipeOptions, passage_characters: int, learns: bool) -> Documents:
    if options.train_file:
        return read_files(options.train_file, options, passage_characters, learns)
    name, config, split = str(options.dataset_name), options.dataset_config_name, options.dataset_split
    return read_dataset(name, config, split, options, passage_characters, options.streaming, learns)
