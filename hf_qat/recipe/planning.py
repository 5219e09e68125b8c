"""`hf-qat plan`: what a run would need, from the model's config and the user's data, without any weights."""

from collections.abc import Iterator
from dataclasses import replace

from hf_qat.evaluation.scoring import shared_context
from hf_qat.layers.summary import gibibytes, megabytes
from hf_qat.loading.config import TRAIN_MODES
from hf_qat.recipe.budget import default_tokens
from hf_qat.recipe.corpus import Corpus
from hf_qat.recipe.fitting import EIGHT_BIT_ADAM, Fit
from hf_qat.recipe.layout import Layout
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.sizing import parse_size
from hf_qat.recipe.source import open_skeleton
from hf_qat.reporting.table import markdown_table
from hf_qat.training.arguments import data_seed


def describe_needs(settings: Settings, layout: Layout) -> Iterator[str]:
    """Ends with the recipe's own refusal if nothing fits."""
    options = settings.options
    source = options.source()
    skeleton = open_skeleton(source)
    settings = settings.starting_from(source, skeleton)
    fit = Fit(settings, skeleton, layout)
    if options.has_data:
        tokens, seed = default_tokens(options, fit.arguments), data_seed(fit.arguments)
        corpus = Corpus(options, source.tokenizer(), fit.row_length, tokens, seed, shared_context(skeleton))
        fit = Fit(settings, skeleton, layout, rows=corpus.prepared.training if corpus.prepared else None)
    size = (
        f"at most {megabytes(parse_size(options.max_size))}"
        if options.max_size
        else megabytes(fit.weight_bytes)
    )
    yield f"Saved weights: {size}"
    batch = f"{fit.asked.batch_rows} x {fit.row_length} tokens"
    if fit.longest > fit.asked.batch_rows * fit.row_length:
        batch += f", or one example of up to {fit.longest:,}"
    yield f"Layout: {layout}, on {fit.device.type}"
    yield f"Peak memory of a process, which has {gibibytes(fit.memory)}, in batches of {batch}:\n"

    rows = [["--train_mode", "--optim", "Without checkpointing", "With --gradient_checkpointing"]]
    for mode in TRAIN_MODES:
        for optim in dict.fromkeys(
            [fit.asked.optim, *([] if layout.is_sharded else [EIGHT_BIT_ADAM, "adafactor"])]
        ):
            setups = (
                replace(fit.asked, train_mode=mode, optim=optim, checkpointing=on) for on in (False, True)
            )
            rows.append([mode, optim, *(gibibytes(fit.footprint.peak(setup)) for setup in setups)])
    yield markdown_table(rows) + "\n"

    chosen = fit.choose()
    disk = fit.disk(chosen)
    yield f"The recipe would use {chosen.flags()}, and about {gibibytes(fit.footprint.peak(chosen))}."
    yield f"Disk: {megabytes(disk.output)} for the output and {megabytes(disk.cache)} for the cache."
