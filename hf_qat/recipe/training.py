"""The steps that make a run's candidates: loading, calibration and training, each of which can resume."""

import copy
import gc
import math
import statistics
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.activation_ranges import OBSERVED_TOKENS, lacks_ranges
from hf_qat.calibration.calibrate import observe
from hf_qat.calibration.gguf_mix import GGUFMix
from hf_qat.data.batching import Batch, calibration_batches
from hf_qat.data.sequences import Sequences
from hf_qat.data.tokenizing import added_bos
from hf_qat.integrations.signals import Signals
from hf_qat.integrations.transformers.config import QATConfig
from hf_qat.integrations.transformers.load import load_float
from hf_qat.integrations.transformers.offloaded import load_student, offload_blocks
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.offloading import holding, stop_offloading
from hf_qat.layers.summary import expected_bytes
from hf_qat.layers.trainable import trainable_layers
from hf_qat.log import logger
from hf_qat.recipe.budget import calibration_tokens
from hf_qat.recipe.delivery import repeatable_settings
from hf_qat.recipe.output import Identity, OutputFolder
from hf_qat.recipe.preflight import RunContext
from hf_qat.recipe.selection import INPUT, Selection
from hf_qat.recipe.supervisor import Diverged, Supervisor
from hf_qat.reporting.table import TRAINED, TWIN
from hf_qat.serialization.folder import weight_bytes
from hf_qat.serialization.lineage import note_training
from hf_qat.serialization.offloading import OffloadFolder
from hf_qat.training.fresh_tokens import MOMENTUM, FreshTokens, warm_up
from hf_qat.training.plugin import QuantizerPlugin
from hf_qat.training.rates import distillation_rate, own_embedding
from hf_qat.training.sequence_trainer import AnyTrainer, SequenceTrainer

_CALIBRATED = "calibrated"


def load_model(
    context: RunContext, selection: Selection, from_pretrained: Callable[..., Any] | None = None
) -> PreTrainedModel:
    """Loads the model that is to be trained, which is the first candidate."""
    if context.is_float:
        model = load_float(context.model.source, device=context.arguments.device)
        selection.add(INPUT, model)
        return model
    config, output = context.settings.quantization, context.output
    config = config.replace(overrides=output.progress.get("overrides", config.overrides))
    model = _load_quantized(context, selection.training, config, from_pretrained)
    if context.mixer is not None and "overrides" not in output.progress:
        with context.autocast():
            if isinstance(context.mixer, GGUFMix):
                own = context.mixer.fit(model, selection.training)
            else:
                size = ranks.first_does(partial(_saved_bytes, model, output.work))
                own = context.mixer.fit(model, selection.training, size)
        output.note(overrides=(overrides := ranks.gathered(own)[0]))
        if overrides != config.overrides:
            del model
            mixed = config.replace(overrides=overrides)
            model = _load_quantized(context, selection.training, mixed, from_pretrained)
    selection.add(INPUT if _is_calibrated(model) else "round-to-nearest", model)
    return model


def _load_quantized(
    context: RunContext, data: Sequences, config: QATConfig, from_pretrained: Callable[..., Any] | None
) -> PreTrainedModel:
    layout, folder = context.layout, context.output.work / "rounded"
    offloading = context.offloading(folder) if context.streaming.student else None
    model = load_student(context.model.source, config, context.arguments.device, offloading, from_pretrained)
    quantizer = model.hf_quantizer
    recorded = {**quantizer.manifest.settings, "recipe": repeatable_settings(context)}
    quantizer.manifest = replace(quantizer.manifest, settings=recorded)
    if layout.stages > 1:
        model.config.update({"pipeline_stages": layout.stages, "replicas": layout.replicas})
    else:  # they would describe the run that made the source
        for key in ("pipeline_stages", "replicas"):
            vars(model.config).pop(key, None)
    if lacks_ranges(model):
        with context.autocast():
            observe(model, _own_batches(context, data, OBSERVED_TOKENS))
    return model


def _saved_bytes(model: PreTrainedModel, scratch: Path) -> int:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        model.save_pretrained(folder, model_card=False)
        return weight_bytes(folder)


def begin_calibration(context: RunContext, selection: Selection, model: PreTrainedModel) -> bool:
    """Whether `model` has yet to be calibrated. A calibration that an earlier run finished is restored."""
    if context.is_float or _is_calibrated(model) or TRAINED in selection.candidates:
        return False
    if is_restored := OffloadFolder(context.output.work / _CALIBRATED).restore_all(model):
        selection.add(_CALIBRATED, model)
    return not is_restored


@contextmanager
def calibrating(
    context: RunContext, selection: Selection, model: PreTrainedModel, data: Sequences
) -> Iterator[tuple[list[Batch], dict[str, Any]]]:
    """Yields this rank's batches and the options for `calibrate`. Afterwards `model` becomes a candidate."""
    distils = context.settings.options.objective == "distill"
    tokens = len((data.set_aside or data).tokens)
    if not distils or (context.settings.options.calibration_tokens and not data.set_aside):
        tokens = calibration_tokens(context.settings.options, tokens)
    # Chats all open alike, but distillation also keeps the model's plain text, which may lack a BOS.
    any_first_token = distils and added_bos(context.model.tokenizer) is None
    files = OffloadFolder(context.output.work / _CALIBRATED)
    options = {"max_tokens": tokens, "checkpoints": files, "any_first_token": any_first_token}
    options["objective"] = context.settings.options.objective
    with context.autocast():
        yield _own_batches(context, data, tokens), options
    files.complete(model)
    selection.add(_CALIBRATED, model)


def _own_batches(context: RunContext, data: Sequences, tokens: int) -> list[Batch]:
    share = ranks.index(), ranks.count()
    return calibration_batches(data, context.arguments.per_device_train_batch_size, tokens, share)


def _is_whole_only_in_training(context: RunContext) -> bool:
    return context.streaming.student and not context.layout.is_split


def _is_calibrated(model: nn.Module) -> bool:
    return all(layer.calibrated for layer in trainable_layers(model).values())


def begin_training(context: RunContext, selection: Selection, model: PreTrainedModel) -> bool:
    """Whether `model` has yet to be trained. For distillation, it also sets the default schedule."""
    options, given = context.settings.options, context.settings.training
    distils = options.objective == "distill"
    if distils and INPUT in selection.candidates and context.teacher is context.model:
        logger.warning(
            "%s keeps its scheme and is its own teacher, so its weights stay as they are: "
            "to change them, give --bits, --objective finetune or --teacher.",
            context.model.name,
        )
        selection.add(TRAINED, None)
    if not context.setup.trains:
        selection.add(TRAINED, None)
    if TRAINED in selection.candidates:
        Supervisor(context.output, given).remove_checkpoints()
        return False
    if _is_whole_only_in_training(context):
        for block in find_blocks(model).values():
            stop_offloading(block)
    if not context.is_float:
        note_training(model, learns_data=not distils, has_other_teacher=options.teacher is not None)
    if distils:
        fresh, bits = _fresh_tokens(context), context.settings.quantization.bits
        _freeze_float_embeddings(model, but=own_embedding(model) if fresh else None)
        at_least = fresh.code_rate if fresh else 0
        context.arguments.learning_rate = given.get("learning_rate") or _distillation_rate(model, at_least)
        if fresh:
            context.arguments.warmup_steps = given.get("warmup_steps", warm_up(bits))
            context.arguments.adam_beta1 = given.get("adam_beta1", MOMENTUM)
    return True


def quantizer_plugin(context: RunContext) -> QuantizerPlugin:
    """The callback that sets the scales' learning rate and monitors the grid. It does not calibrate."""
    options = context.settings.options
    plugin = QuantizerPlugin(calibration_tokens=0, scale_learning_rate=options.scale_learning_rate)
    if fresh := _fresh_tokens(context):
        plugin.level_decay, plugin.pace = fresh.level_decay, fresh.pace
    plugin.only_distils = options.objective == "distill"
    return plugin


@contextmanager
def supervising(
    context: RunContext, selection: Selection, trainer: AnyTrainer, signals: Signals
) -> Iterator[str | None]:
    """Yields the checkpoint that `trainer` resumes from. Afterwards its model becomes a candidate.

    If the loss diverges, the candidate is the last good checkpoint, and without one there is none.
    """
    output, best, is_sound = context.output, selection.best, True
    starting_loss = math.inf if best is None else selection.candidates[best]["loss"]
    supervisor = Supervisor(output, context.settings.training, starting_loss)
    try:
        with selection.teaching(), supervisor.watching(trainer, signals):
            yield supervisor.checkpoint()
    except Diverged as error:
        traceback.clear_frames(error.__traceback__)  # they hold the optimizer
        output.note(ran_away_at=error.step)
        # A step's loss is that of the weights from the step before.
        good = supervisor.checkpoint(before=error.step - 1)
        logger.warning(
            "The loss ran away at step %d and reached %.3g, so training goes back to %s and ends: "
            "lower --learning_rate.",
            *(error.step, error.loss, Path(good).name if good else "its start"),
        )
        is_sound = good is not None
        if good is not None:
            trainer.restore(good)
    output.note(log_history=ranks.gathered(trainer.state.log_history)[0])
    model = trainer.release(OffloadFolder(output.work / TRAINED))
    gc.collect()  # the optimizer's state makes room for the saved model
    if _is_whole_only_in_training(context):
        offload_blocks(model, context.offloading(output.work / TRAINED))
    selection.add(TRAINED, model if is_sound else None)
    supervisor.remove_checkpoints()


def compare_with_float(context: RunContext, selection: Selection, signals: Signals) -> None:
    """Runs the same fine-tune in float, in a folder of its own, to show what quantization costs."""

    def fine_tune() -> PreTrainedModel:
        logger.info("Running the same fine-tune in float.")
        run, arguments, settings = context.output, copy.copy(context.arguments), context.settings
        output = OutputFolder(str(run.work / "float-twin"), run.progress["command"], [], overwrite=True)
        arguments.output_dir, arguments.report_to = str(output.path), []
        model = load_float(context.model.source, device=arguments.device)
        loss = selection.teacher_head(), settings.options.distill_weight
        with closing(output):
            output.open(Identity(**run.progress["identity"]))
            trainer = SequenceTrainer(
                model, arguments, selection.training, *loss, eval_dataset=selection.held_out
            )
            supervisor = Supervisor(output, {**settings.training, "resume_from_checkpoint": None})
            with selection.teaching(), supervisor.watching(trainer, signals):
                trainer.train(supervisor.checkpoint())
            supervisor.remove_checkpoints()
        for parameter in trainer.release().parameters():  # as it would be saved
            parameter.data = parameter.data.to(context.model.dtype).float()
        return model

    size = expected_bytes(context.model.skeleton, None, context.model.dtype)
    try:
        selection.add_comparison(TWIN, fine_tune, size)
    except Diverged as error:
        logger.warning("In float, the loss ran away at step %d, so the table has no such row.", error.step)


def _fresh_tokens(context: RunContext) -> FreshTokens | None:
    """None where the codes must move slowly: on tokens that calibration has seen, or through an adapter."""
    if not context.set_aside or context.setup.train_mode != "full":
        return None
    corpus, replicas = context.corpus, context.layout.replicas
    tokens, length = corpus.training_tokens - context.tokens_set_aside, corpus.sequences.length
    return FreshTokens.of(context.model.skeleton, context.arguments, tokens, length, replicas)


def _distillation_rate(model: PreTrainedModel, at_least: float) -> float:
    """The median of the learning rates that suit the blocks, which may be offloaded."""
    rates = []
    for block in find_blocks(model).values():
        if find_layers(block, QuantizedLayer):
            with holding(block):
                rates.append(distillation_rate(block, at_least))
    return statistics.median(rates) if rates else distillation_rate(model, at_least)


def _freeze_float_embeddings(model: PreTrainedModel, but: nn.Parameter | None) -> None:
    """A float embedding or head equals the teacher's already, and has the largest gradient of a step."""
    for module in model.modules():
        is_table = isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
        if is_table and not isinstance(module, QuantizedLayer) and module.weight is not but:
            module.requires_grad_(False)
