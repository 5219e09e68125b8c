"""`hf-qat data` takes the recipe's flags, and prepares and shows the rows that it would train on."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

from hf_qat.data.cache import Rows, cache_root
from hf_qat.data.preview import describe_documents, describe_overlap, describe_rows
from hf_qat.kernels.device import computing_in
from hf_qat.recipe import parse_settings
from hf_qat.recipe.arguments import training_arguments
from hf_qat.recipe.budget import training_tokens
from hf_qat.recipe.corpus import Corpus, evaluation_rows
from hf_qat.recipe.models import identity_of, load_teacher
from hf_qat.recipe.setting_up import open_teacher
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.source import open_source
from hf_qat.training.arguments import compute_dtype, data_seed


def main(argv: Sequence[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # on Windows, a pipe's lacks most characters
    for line in _describe(parse_settings(["--output_dir=.", *argv])):
        print(line.encode(encoding, "backslashreplace").decode(encoding))


def _describe(settings: Settings) -> Iterator[str]:
    options = settings.options
    source = open_source(options.model_name_or_path)
    length = source.row_length(options.max_length)
    arguments = training_arguments(settings, length)

    teacher = open_teacher(source, options.teacher)
    load = partial(load_teacher, teacher, settings.quantization.train_mode, arguments.device, None)
    tokens = training_tokens(options, arguments, length, load)
    seed = data_seed(arguments)
    corpus = Corpus(options, source.tokenizer, length, tokens, seed)
    evaluated = evaluation_rows(options, source.tokenizer, length)
    if (prepared := corpus.prepared) is not None:
        training, held_out = Rows(prepared.tokens, prepared.mask).split_at(corpus.training_rows)
        yield from describe_documents(prepared)
    else:
        corpus.announce()
        with computing_in(compute_dtype(arguments), arguments.device):
            training, held_out = corpus.complete(load(), identity=identity_of(teacher))
        for label, rows in ("Training", training), ("Held out", held_out):
            yield f"{label}: {len(rows):,} rows of {length:,}, with {rows.tokens.numel():,} tokens"
        yield f"Cached in {cache_root()}"
    yield from describe_overlap("the held-out rows", training.tokens, held_out)
    if evaluated is not None:
        yield from describe_overlap("--eval_file", training.tokens, Rows(evaluated))
    yield from describe_rows(training, source.tokenizer)
