"""The callback that gives a stock `Trainer` what QAT needs."""

import math
from typing import Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_qat.calibration.calibrate import DEFAULT_PASSES, DEFAULT_TOKENS
from hf_qat.errors import QATError
from hf_qat.integrations.peft.wrapping import check_adapters
from hf_qat.integrations.transformers.call_stack import running_trainer
from hf_qat.kernels.device import working_memory
from hf_qat.layers.inputs import start_observing, update_ranges
from hf_qat.layers.shards import is_sharded
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.training.arguments import check_arguments, check_optimizer, compute_dtype
from hf_qat.training.monitor import MonitorCallback
from hf_qat.training.scale_rate import ScaleRate
from hf_qat.training.start import prepare_start, prepared_models


class QuantizerPlugin(MonitorCallback):
    """Calibrates the model on the first batches, gives the scales their own rate, and monitors the grid.

    Args:
        calibration_tokens: How much of the training data to calibrate on; 0 starts from round-to-nearest.
            A model that is already calibrated, as after resuming, is left as it is.
        scale_learning_rate: The peak rate of the scales' logarithms. It follows the Trainer's schedule.
            Distillation takes 5e-4 at 4 bits, and twice that for each bit less. A fine-tune takes a rate in
            step with its learning rate, so that the model moves about as far as a float one would.
        reconstruction_passes: How often gradient descent on each block goes over the calibration data.
        fake_quant_start: The step from which training quantizes activations; below 1, a share of all steps.
            Evaluation and saved models always do.
        observer_freeze: The same for when the ranges of static activations stop moving.
    """

    def __init__(
        self,
        calibration_tokens: int = DEFAULT_TOKENS,
        scale_learning_rate: float | None = None,
        reconstruction_passes: int = DEFAULT_PASSES,
        fake_quant_start: float = 0,
        observer_freeze: float = 0.5,
    ) -> None:
        super().__init__()
        self._options = {
            "calibration_tokens": calibration_tokens,
            "scale_learning_rate": scale_learning_rate,
            "reconstruction_passes": reconstruction_passes,
            "fake_quant_start": fake_quant_start,
            "observer_freeze": observer_freeze,
        }
        for name, value in self._options.items():
            if value is not None and not 0 <= value < math.inf:
                raise QATError(f"{name}={value} cannot work: use zero or a positive number.")
        self.calibration_tokens = calibration_tokens
        self.reconstruction_passes = reconstruction_passes
        self.scale_learning_rate = scale_learning_rate
        self.fake_quant_start, self.observer_freeze = fake_quant_start, observer_freeze
        self.only_distils = False
        self._layers: list[TrainableLayer] = []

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
        super().on_train_begin(args, state, control, **context)
        self._layers = list(trainable_layers(model).values())
        self._observer = prepared_models(model)[0].hf_quantizer.quantization_config.observer
        self._end_step()  # a step that ran out of memory is being tried again
        self._holding = _worth_holding(model, args)
        self._scale_rate = ScaleRate(model, context["optimizer"])
        only_distils = self.only_distils or getattr(trainer, "distill_weight", 0) == 1
        if self.scale_learning_rate is not None:
            self._scale_rate.set(self.scale_learning_rate)
        elif only_distils:
            self._scale_rate.suit_distillation()
        loader, budget = context["train_dataloader"], (self.calibration_tokens, self.reconstruction_passes)
        prepare_start(model, args, state, loader, *budget, only_distils)
        if self.scale_learning_rate is None and not only_distils:
            self._scale_rate.suit_fine_tuning(state.max_steps, self._scales_share(state))

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        super().on_step_begin(args, state, control, **context)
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

    def on_optimizer_step(self, *args: Any, **context: Any) -> None:
        self._scale_rate.after_step()

    def on_train_end(self, *args: Any, **context: Any) -> None:
        super().on_train_end(*args, **context)
        self._end_step()

    def _scales_share(self, state: TrainerState) -> float:
        """`ScaleRate.measure_share` at the calibrated start. Checkpoints keep it, for a resumed run."""
        kept = state.stateful_callbacks.setdefault(QuantizerPlugin.__name__, {"args": self._options})
        if "scales_share" not in kept:
            kept["scales_share"] = self._scale_rate.measure_share(state.max_steps)
        return kept["scales_share"]

    def _end_step(self) -> None:
        for layer in self._layers:
            layer.held, layer.seen, layer.rounds_inputs = None, None, True


class DefaultCalibration(TrainerCallback):
    """Calibrates with the default settings in a `Trainer` that was given no `QuantizerPlugin`."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        if not _count_plugins(running_trainer()):
            prepare_start(context["model"], args, state, context["train_dataloader"])


def _count_plugins(trainer: Any) -> int:
    return sum(isinstance(each, QuantizerPlugin) for each in trainer.callback_handler.callbacks)


def _has_come(moment: float, state: TrainerState) -> bool:
    return state.global_step >= (moment if moment >= 1 else moment * state.max_steps)


def _worth_holding(model: nn.Module, args: TrainingArguments) -> list[TrainableLayer]:
    """The layers that cache their quantized weight across micro-batches. None do where memory is short."""
    if args.gradient_accumulation_steps == 1 or args.torch_compile:
        return []
    if is_sharded(model) or any(part.is_activation_checkpointing for part in prepared_models(model)):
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
