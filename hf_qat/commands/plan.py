"""`hf-qat plan`: the memory and disk that a run would need. It reads the config and the data, and no weights.

It takes the recipe's flags, and the launcher's --num_processes. With --device_memory it plans for a machine
with such a GPU.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from hf_qat.calibration.mixed_precision import parse_size
from hf_qat.commands import Parser
from hf_qat.evaluation.scoring import shared_context
from hf_qat.grids.scheme import MIXED
from hf_qat.integrations.transformers.config import TRAIN_MODES
from hf_qat.integrations.transformers.language_model import open_skeleton
from hf_qat.layers.summary import gibibytes, megabytes
from hf_qat.log import say
from hf_qat.recipe.arguments import device_of, process_layout
from hf_qat.recipe.budget import default_tokens, without_idle_training
from hf_qat.recipe.data import read_corpus
from hf_qat.recipe.memory import EIGHT_BIT_ADAM, MemoryPlan
from hf_qat.recipe.preflight import make_mixer, teacher_source
from hf_qat.recipe.settings import parse_settings
from hf_qat.reporting.table import markdown_table
from hf_qat.training.arguments import data_seed


def main(argv: Sequence[str]) -> None:
    launcher = Parser(prog="hf-qat plan", add_help=False, allow_abbrev=False)
    launcher.add_argument("--num_processes", type=int, default=1)
    launch, flags = launcher.parse_known_args(argv)
    layout, settings = process_layout(parse_settings(["--output_dir=.", *flags]), launch.num_processes)
    options = settings.options
    skeleton = open_skeleton(source := options.source())
    settings = settings.starting_from(source, skeleton)
    if options.max_size:  # for its refusal of a size that is out of reach
        make_mixer(settings, source, skeleton)
    is_elsewhere = options.device_memory is not None
    if not is_elsewhere or settings.training.get("use_cpu"):
        settings = without_idle_training(settings, source, layout, device_of(settings))
    is_saved = teacher_source(options, source).manifest is not None
    make_plan = partial(
        MemoryPlan, settings, skeleton, layout, is_elsewhere=is_elsewhere, has_saved_teacher=is_saved
    )
    plan = make_plan()
    if options.has_data:
        length, tokens = plan.footprint.sequence_length, default_tokens(options, plan.device)
        seed, context = data_seed(plan.arguments), shared_context(skeleton)
        data = read_corpus(options, source.tokenizer(), length, tokens, seed, context).prepared
        plan = make_plan(data=data.training if data else None)

    footprint, asked, peak, limit = plan.footprint, plan.asked, plan.peak, options.max_size
    size = f"at most {megabytes(parse_size(limit))}" if limit else megabytes(footprint.weight_bytes)
    limited = "GGUF file" if limit and settings.quantization.grid == MIXED else "Saved weights"
    say(f"{limited}: {size}", f"Layout: {layout}, on {plan.device.type}")
    batch = f"{asked.batch_rows} x {footprint.sequence_length} tokens"
    if footprint.longest > asked.batch_rows * footprint.sequence_length:
        batch += f", or one example of up to {footprint.longest:,}"
    say(f"Peak memory of a process, which has {gibibytes(plan.available)}, in batches of {batch}:\n")

    rows = [["--train_mode", "--optim", "Without checkpointing", "With --gradient_checkpointing"]]
    optimizers = [asked.optim, *([] if layout.is_sharded else [EIGHT_BIT_ADAM, "adafactor"])]
    for mode, optim in product(TRAIN_MODES, dict.fromkeys(optimizers)):
        setups = (
            replace(asked, train_mode=mode, optim=optim, checkpointing=on, trains=True)
            for on in (False, True)
        )
        rows.append([mode, optim, *(gibibytes(peak(setup)) for setup in setups)])
    say(markdown_table(rows) + "\n")

    chosen = plan.choose()  # the recipe's own refusal, if nothing fits
    output, cache = plan.disk_bytes(chosen)
    say(f"The recipe would use {chosen.flags()}, and about {gibibytes(peak(chosen))}.")
    say(*plan.notes(chosen))
    if plan.device.type != "cpu":
        say(f"Host memory: {gibibytes(plan.host_bytes(chosen))} for each process.")
    say(f"Disk: {megabytes(output)} for the output and {megabytes(cache)} for the cache.")
    if not is_elsewhere:
        plan.setup_for_run(None)  # for its refusal, if this host or its disks are too small
