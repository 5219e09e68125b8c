"""`--compare_float`: the run's fine-tune without the grid, which shows what the grid costs."""

import copy
from contextlib import closing
from typing import Any

from transformers import PreTrainedModel

from hf_qat.data.cache import Rows
from hf_qat.errors import QATError
from hf_qat.layers.head import Head
from hf_qat.loading.load import load_float
from hf_qat.log import logger
from hf_qat.recipe.output import Identity, OutputFolder
from hf_qat.recipe.setting_up import Preparation
from hf_qat.recipe.stopping import Signals
from hf_qat.recipe.supervisor import Supervisor, writing_checkpoints
from hf_qat.recipe.trainers import FloatTrainer


def check_float_twin(prepared: Preparation) -> None:
    mode, saved = prepared.settings.quantization.train_mode, prepared.model.source.manifest
    if prepared.layout.is_split:
        raise QATError(
            "--compare_float runs on one device or data parallel: drop it, or FSDP and the stages."
        )
    if mode != "full":
        raise QATError(
            f"--compare_float trains all weights, and this run has train_mode {mode}: drop it, or pass "
            "--train_mode full."
        )
    if saved is not None and any(scheme.activations for scheme in saved.schemes.values()):
        raise QATError(
            f"{prepared.model.name} rounds its activations, so it has no float form: drop --compare_float."
        )


def train_float_twin(
    prepared: Preparation, rows: tuple[Rows, Rows], teacher_head: Head | None, signals: Signals
) -> PreTrainedModel:
    """From the same start, on the same batches and with the same arguments. It resumes as the run does."""
    logger.info("Running the same fine-tune in float.")
    run, arguments = prepared.output, copy.copy(prepared.arguments)
    output = OutputFolder(str(run.work / "float-twin"), run.progress["command"], [], overwrite=True)
    arguments.output_dir, arguments.report_to = str(output.path), []
    given: dict[str, Any] = {**prepared.settings.training, "resume_from_checkpoint": None}
    model = load_float(prepared.model.source).to(arguments.device)
    with closing(output):
        output.open(Identity(**run.progress["identity"]))
        supervisor, weight = Supervisor(output, signals, 0, given), prepared.settings.options.distill_weight
        trainer = FloatTrainer(
            model, arguments, rows[0], teacher_head, weight, eval_dataset=rows[1], callbacks=[supervisor]
        )
        trainer.supervisor = supervisor
        with signals.deferred(), writing_checkpoints(output.path):
            trainer.go_on_from(supervisor.checkpoint())
        supervisor.remove_unwanted()
    trainer.accelerator.free_memory()
    for parameter in model.parameters():  # as it would be saved
        parameter.data = parameter.data.to(prepared.model.dtype).float()
    return model
