"""`hf-qat data` takes the recipe's flags, and prepares and shows the sequences that it would train on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from hf_qat.data.batching import Batches
from hf_qat.data.preview import describe_batches, describe_documents, describe_overlap, describe_sequences
from hf_qat.evaluation.measure import Measure
from hf_qat.evaluation.scoring import shared_context
from hf_qat.integrations.transformers.offloaded import Offloading, load_teacher
from hf_qat.kernels.device import computing_in
from hf_qat.log import say
from hf_qat.recipe.arguments import has_own_precision, training_arguments
from hf_qat.recipe.budget import token_budget, without_idle_training
from hf_qat.recipe.data import announce_corpus, held_out_sequences, read_corpus, unused_data
from hf_qat.recipe.memory import MemoryPlan
from hf_qat.recipe.precision import needs_fp32
from hf_qat.recipe.preflight import open_models
from hf_qat.recipe.settings import parse_settings
from hf_qat.serialization.cache import cache_root
from hf_qat.training.arguments import compute_dtype, data_seed
from hf_qat.training.parallel.layout import ONE_PROCESS


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(["--output_dir=.", *argv])
    options = settings.options
    model, teacher, length = open_models(options)
    arguments, skeletons = training_arguments(settings, length), (model.skeleton, teacher.skeleton)
    tokens, seed = token_budget(settings, arguments, model, teacher, length), data_seed(arguments)
    corpus = read_corpus(options, model.tokenizer, length, tokens, seed, shared_context(*skeletons))
    set_aside = corpus.set_aside(1) if arguments.num_train_epochs else 0
    measure = Measure(model.tokenizer, skeletons, options.max_length, options.max_eval_samples)
    files = measure.read(options.eval_file or [], options, options.has_data)
    if (prepared := corpus.prepared) is not None:
        training, held_out = prepared.sequences.split_at(corpus.training_count)
        say(*describe_documents(prepared), *filter(None, [unused_data(corpus)]))
    else:
        announce_corpus(corpus, set_aside)
        settings = settings.starting_from(model.source, model.skeleton)
        settings = without_idle_training(settings, model.source, ONE_PROCESS, arguments.device)
        plan = MemoryPlan(settings, model.skeleton, has_saved_teacher=teacher.source.manifest is not None)
        setup = plan.choose()  # the recipe's, so that it finds this text in the cache
        streaming, dtype = plan.streaming(setup), compute_dtype(arguments)
        is_tried = not (has_own_precision(settings) or streaming.teacher)
        if is_tried and needs_fp32(teacher, setup.train_mode, arguments.device, dtype, length):
            dtype = torch.float32
        cache_root().mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache_root()) as scratch, computing_in(dtype, arguments.device):
            offloading = Offloading(Path(scratch) if streaming.on_disk else None, streaming.rounds)
            writer = load_teacher(
                teacher.source, setup.train_mode, arguments.device, offloading if streaming.teacher else None
            )
            training, held_out = corpus.complete(
                writer, identity=teacher.source.identity, is_live=setup.has_live_teacher
            )
        for label, part in ("Training", training), ("Held out", held_out):
            say(f"{label}: {len(part):,} sequences of {length:,}, with {part.tokens.numel():,} tokens")
        say(f"Cached in {cache_root()}")
    arguments = training_arguments(settings, length, tokens=corpus.training_tokens)
    trained = training.split_at(set_aside)[1]
    say(*describe_batches(Batches(trained, arguments.per_device_train_batch_size)))
    say(*describe_overlap("the held-out sequences", training, held_out_sequences(corpus, held_out)))
    for file in files:
        say(f"Scored on {file.name}: {file.measure}")
        label = "--eval_file" if len(files) == 1 else f"--eval_file {file.name}"
        say(*describe_overlap(label, training, file.all_sequences()))
    say(*describe_sequences(replace(training, hidden_states=None), model.tokenizer))
