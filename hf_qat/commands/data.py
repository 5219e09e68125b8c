"""`hf-qat data` takes the recipe's flags, and prepares and shows the rows that it would train on."""

from collections.abc import Iterator, Sequence
from functools import partial

from hf_qat.data.batching import Batches
from hf_qat.data.cache import cache_root
from hf_qat.data.preview import describe_batches, describe_documents, describe_overlap, describe_rows
from hf_qat.evaluation.measure import Measure
from hf_qat.evaluation.scoring import shared_context
from hf_qat.kernels.device import computing_in
from hf_qat.log import say
from hf_qat.recipe import parse_settings
from hf_qat.recipe.arguments import training_arguments
from hf_qat.recipe.budget import training_tokens
from hf_qat.recipe.corpus import Corpus
from hf_qat.recipe.models import load_teacher
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.source import LanguageModel
from hf_qat.training.arguments import compute_dtype, data_seed


def main(argv: Sequence[str]) -> None:
    for line in _describe(parse_settings(["--output_dir=.", *argv])):
        say(line)


def _describe(settings: Settings) -> Iterator[str]:
    options = settings.options
    model = LanguageModel.open(options.source())
    length = model.row_length(options.max_length)
    arguments = training_arguments(settings, length)

    teacher = model.teacher(options.teacher, options.objective)
    load = partial(load_teacher, teacher.source, settings.quantization.train_mode, arguments.device, None)
    tokens = training_tokens(options, arguments, length, load)
    seed = data_seed(arguments)
    corpus = Corpus(
        options, model.tokenizer, length, tokens, seed, shared_context(model.skeleton, teacher.skeleton)
    )
    skeletons = (model.skeleton, teacher.skeleton)
    measure = Measure(model.tokenizer, skeletons, options.max_length, options.max_eval_samples)
    files = measure.read(options.eval_file or [], options, options.has_data)
    if (prepared := corpus.prepared) is not None:
        training, held_out = prepared.rows.split_at(corpus.training_rows)
        yield from describe_documents(prepared)
        yield from filter(None, [corpus.shortfall()])
    else:
        corpus.announce()
        with computing_in(compute_dtype(arguments), arguments.device):
            training, held_out = corpus.complete(load(), identity=teacher.source.identity)
        for label, rows in ("Training", training), ("Held out", held_out):
            yield f"{label}: {len(rows):,} rows of {length:,}, with {rows.tokens.numel():,} tokens"
        yield f"Cached in {cache_root()}"
    arguments = training_arguments(settings, length, tokens=corpus.training_tokens)
    yield from describe_batches(Batches(training, arguments.per_device_train_batch_size))
    yield from describe_overlap("the held-out rows", training, corpus.held_out_sequences(held_out))
    for file in files:
        yield f"Scored on {file.name}: {file.measure}"
        label = "--eval_file" if len(files) == 1 else f"--eval_file {file.name}"
        yield from describe_overlap(label, training, file.all_rows())
    yield from describe_rows(training, model.tokenizer)
