"""The callbacks that give a stock `Trainer` what QAT needs."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_qat.calibration.activation_ranges import OBSERVED_TOKENS, lacks_ranges
from hf_qat.calibration.calibrate import DEFAULT_TOKENS, calibrate, observe
from hf_qat.errors import QATError
from hf_qat.integrations.peft.wrapping import check_adapters
from hf_qat.integrations.transformers.call_stack import running_handler, running_trainer
from hf_qat.integrations.transformers.edits import adopt_new_modules
from hf_qat.integrations.trl import prepare_reference_model
from hf_qat.kernels.device import computing_in, working_memory
from hf_qat.layers.base import find_layers
from hf_qat.layers.inputs import start_observing, update_ranges
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.states import begin_float_phase, calibrate_if_due, end_float_phase
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.log import logger
from hf_qat.serialization.lineage import note_training
from hf_qat.training.arguments import check_arguments, check_optimizer, compute_dtype
from hf_qat.training.calibration_data import calibration_batches
from hf_qat.training.late_start import (
    NEAR_THE_END,
    forget_momentum,
    is_plain_fine_tune,
    obstacle_to,
)
from hf_qat.training.level_decay import STEPS_AT_ONCE, decay_to_levels
from hf_qat.training.monitor import MonitorCallback
from hf_qat.training.rates import ScaleRate
from hf_qat.training.self_distillation import LONGEST_PASS, calibrate_and_distil


@dataclass(eq=False)
class QuantizerPlugin(TrainerCallback):
    """Calibrates the model on the first batches, gives the scales their own rate, and monitors the grid.

    Args:
        calibration_tokens: How much of the training data to calibrate on; 0 starts from round-to-nearest.
            A model that is already calibrated, as after resuming, is left as it is.
        scale_learning_rate: The peak rate of the scales' logarithms. It follows the Trainer's schedule.
            Distillation takes 5e-4 at 4 bits, and twice that for each bit less. A fine-tune takes a rate in
            step with its learning rate, so that the model moves about as far as a float one would.
        reconstruction_passes: How often gradient descent on each block goes over the calibration data.
            By default that is 3 at 2 bits, 2 for MXFP4, and 1 at 3 bits, or at 4 from 65,536 tokens on.
        fake_quant_start: The step from which training quantizes activations; below 1, a share of all steps.
            Evaluation and saved models always do.
        observer_freeze: The same for when the ranges of static activations stop moving.
        level_decay: Pulls each latent weight towards its level, so that only a lasting gradient changes a
            code. It suits distillation on many tokens, in the train mode "full".
        calibration_start: The step until which the model learns in float; below 1, a share of all steps.
            It is calibrated then, or earlier if it is evaluated or saved. By default that is the last step in
            a plain fine-tune of all weights that has 20 steps or more, and otherwise 0.
    """

    calibration_tokens: int = DEFAULT_TOKENS
    scale_learning_rate: float | None = None
    reconstruction_passes: int | None = None
    fake_quant_start: float = 0
    observer_freeze: float = 0.5
    level_decay: float = 0
    calibration_start: float | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not 0 <= value < math.inf:
                raise QATError(f"{name}={value} cannot work: use zero or a positive number.")
        self.only_distils = False
        self.pace = 1.0
        """A factor on the scales' default rate in distillation."""

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        trainable_layers(context["model"])
        check_arguments(args)
        check_optimizer(args)
        check_adapters(context["model"], args)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        model, trainer = context["model"], running_trainer()
        check_optimizer(args)
        if trainer and _count_plugins(trainer) > 1:
            raise QATError(
                "The trainer has two QuantizerPlugins, and each would act on the scales: keep one."
            )
        if args.fsdp and not is_sharded(model):
            raise QATError(
                "fsdp= has not sharded the model, because it needs GPUs and FSDP version 2: load it with "
                "distributed_config=DistributedConfig(fsdp_size=N) instead."
            )
        _set_monitors(MonitorCallback())
        self._layers = list(trainable_layers(model).values())
        if self.level_decay and not any(layer.latent.requires_grad for layer in self._layers):
            raise QATError('level_decay needs latent weights that learn: use train_mode="full", or drop it.')
        self._observer = _prepared_models(model)[0].hf_quantizer.quantization_config.observer
        self._end_step()  # a step that ran out of memory is being tried again
        self._holding = _worth_holding(model, args)
        self._scale_rate = ScaleRate(model, context["optimizer"])
        only_distils = self.only_distils or getattr(trainer, "distill_weight", 0) == 1
        if self.scale_learning_rate is not None:
            self._scale_rate.set(self.scale_learning_rate)
            if self.scale_learning_rate and not any(layer.gains for layer in self._layers):
                logger.warning("This grid's scales cannot learn, so scale_learning_rate has no effect.")
        elif only_distils:
            self._scale_rate.suit_distillation(self.pace)
        self._model, self._optimizer, self._has_ended = model, context["optimizer"], False
        self._start = (
            0 if only_distils and not self.calibration_start else self._planned_start(trainer, state)
        )
        self._prepare_start(model, args, state, context["train_dataloader"], only_distils, bool(self._start))
        if not (self._start or only_distils):
            self._suit_fine_tuning(state)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        if self._start and _has_come(self._start, state):
            calibrate_if_due(self._model)
        for layer in self._holding:
            layer.held = {}
        for layer in self._layers:
            layer.rounds_inputs = _has_come(self.fake_quant_start, state)
        if not _has_come(self.observer_freeze, state):
            start_observing(self._layers)

    def on_pre_optimizer_step(self, *args: Any, **context: Any) -> None:
        update_ranges(self._layers, self._observer)
        self._end_step()
        self._scale_rate.before_step()

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        self._scale_rate.after_step()
        if self.level_decay and (state.global_step + 1) % STEPS_AT_ONCE == 0:
            decay_to_levels(self._layers, context["optimizer"], self.level_decay)

    def on_train_end(self, *args: Any, **context: Any) -> None:
        self._has_ended = True
        calibrate_if_due(self._model)
        _set_monitors()
        self._end_step()

    def _prepare_start(
        self,
        model: nn.Module,
        args: TrainingArguments,
        state: TrainerState,
        loader: Any,
        only_distils: bool,
        is_late: bool = False,
    ) -> None:
        """Refuses what cannot work, then calibrates on the loader's first batches if that is still due."""
        tokens, batches = self.calibration_tokens, None
        for part in _prepared_models(model):
            check_arguments(args)
            check_adapters(model, args)
            adopt_new_modules(part)
            end_float_phase(part)  # an earlier run may have been interrupted
            note_training(part, learns_data=not only_distils)
            is_calibrated = all(layer.calibrated for layer in trainable_layers(part).values())
            prepare_reference_model(args, will_calibrate=bool(tokens) and not is_calibrated)
            will_calibrate = tokens and not is_calibrated and state.global_step == 0
            if not (will_calibrate or lacks_ranges(part)):
                continue
            with computing_in(compute_dtype(args), args.device):
                wanted = (1 + LONGEST_PASS * is_late) * tokens if will_calibrate else OBSERVED_TOKENS
                batches = batches or calibration_batches(part, running_trainer(), loader, wanted)
                if is_late:
                    begin_float_phase(part, partial(self._calibrate_late, batches, args, state))
                elif will_calibrate:
                    objective = "distill" if only_distils else "finetune"
                    calibrate(part, batches, tokens, self.reconstruction_passes, objective=objective)
                else:
                    observe(part, batches)

    def _planned_start(self, trainer: Any, state: TrainerState) -> float:
        """`calibration_start`, or its default for this run."""
        if self.calibration_start == 0 or state.global_step:  # a checkpoint is always calibrated
            return 0
        obstacle = obstacle_to(self._model, trainer) if self.calibration_tokens else "calibration_tokens is 0"
        if self.calibration_start and obstacle:
            raise QATError(f"calibration_start cannot work, because {obstacle}: drop it.")
        if obstacle or (self.calibration_start is None and not is_plain_fine_tune(trainer, state.max_steps)):
            return 0
        logger.info("The model learns in float for now, and is calibrated before it is evaluated or saved.")
        return self.calibration_start or math.inf

    def _calibrate_late(self, batches: list[Any], args: TrainingArguments, state: TrainerState) -> None:
        logger.info("Calibrating after step %d of %d.", state.global_step, state.max_steps)
        model, tokens = self._model, self.calibration_tokens
        run = partial(calibrate, model, batches, tokens, self.reconstruction_passes)
        with computing_in(compute_dtype(args), args.device):
            if self._has_ended or _has_come(NEAR_THE_END, state):
                learned = state.global_step * args.gradient_accumulation_steps
                calibrate_and_distil(model, batches, tokens, learned, partial(run, objective="distill"))
            else:
                run(objective="finetune")
        forget_momentum(self._optimizer, (gain for layer in self._layers for gain in layer.gains))
        self._suit_fine_tuning(state)

    def _suit_fine_tuning(self, state: TrainerState) -> None:
        """Sets the scales' default rate by a measure of the calibrated model, which checkpoints keep."""
        if self.scale_learning_rate is None:
            kept = state.stateful_callbacks.setdefault(QuantizerPlugin.__name__, {"args": asdict(self)})
            if "scales_share" not in kept:
                kept["scales_share"] = self._scale_rate.measure_share(state.max_steps)
            self._scale_rate.suit_fine_tuning(state.max_steps, kept["scales_share"])

    def _end_step(self) -> None:
        for layer in self._layers:
            layer.held, layer.seen, layer.rounds_inputs = None, None, True


class DefaultCalibration(TrainerCallback):
    """Calibrates with the default settings in a `Trainer` that was given no `QuantizerPlugin`."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        if not _count_plugins(running_trainer()):
            model, loader = context["model"], context["train_dataloader"]
            QuantizerPlugin()._prepare_start(model, args, state, loader, only_distils=False)


def _prepared_models(model: nn.Module) -> list[PreTrainedModel]:
    """The model itself, or those inside a `PeftModel` or a module of the user's, that were loaded for QAT."""
    return [
        part for part in model.modules() if "hf_quantizer" in vars(part) and find_layers(part, TrainableLayer)
    ]


def _set_monitors(*monitors: MonitorCallback) -> None:
    """Replaces the running trainer's monitors. Standing first, they add to the logs before any are read."""
    if (handler := running_handler()) is not None:
        others = [each for each in handler.callbacks if not isinstance(each, MonitorCallback)]
        handler.callbacks = [*monitors, *others]  # a new list, as the handler is going through the old one


def _count_plugins(trainer: Any) -> int:
    return sum(isinstance(each, QuantizerPlugin) for each in trainer.callback_handler.callbacks)


def _has_come(moment: float, state: TrainerState) -> bool:
    return state.global_step >= (moment if moment >= 1 else moment * state.max_steps)


def _worth_holding(model: nn.Module, args: TrainingArguments) -> list[TrainableLayer]:
    """The layers that cache their quantized weight across micro-batches. None do where memory is short."""
    if args.gradient_accumulation_steps == 1 or args.torch_compile:
        return []
    if is_sharded(model) or any(part.is_activation_checkpointing for part in _prepared_models(model)):
        return []
    layers = trainable_layers(model).values()
    # An adapter may be switched off within a step, as for DPO's reference.
    projections = [
        layer
        for layer in layers
        if not (isinstance(layer, nn.Embedding) or layer.has_frozen_base or layer.adapter)
    ]
    size = compute_dtype(args).itemsize * sum(layer.latent.numel() for layer in projections)
    return projections if size <= working_memory(args.device) else []
