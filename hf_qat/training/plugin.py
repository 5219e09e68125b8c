"""The callback that gives a stock `Trainer` what QAT needs."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_qat.calibration.calibrate import DEFAULT_PASSES, DEFAULT_TOKENS, calibrate
from hf_qat.errors import QATError
from hf_qat.kernels.device import computing_in, working_memory
from hf_qat.layers.trainable import TrainableLayer, trainable_layers
from hf_qat.training.scale_rate import ScaleRate


class QuantizerPlugin(TrainerCallback):
    """Calibrates the model on the first batches, and gives the scales their own learning rate.

    Args:
        calibration_tokens: How much of the training data to calibrate on; 0 starts from round-to-nearest.
            A model that is already calibrated, as after resuming, is left as it is.
        scale_learning_rate: The peak rate of the scales' logarithms. It follows the Trainer's schedule.
            By default it is 5e-4 at 4 bits, and doubles with each bit less.
        reconstruction_passes: How often gradient descent on each block goes over the calibration data.
    """

    def __init__(
        self,
        calibration_tokens: int = DEFAULT_TOKENS,
        scale_learning_rate: float | None = None,
        reconstruction_passes: int = DEFAULT_PASSES,
    ) -> None:
        for name, value in (
            ("calibration_tokens", calibration_tokens),
            ("scale_learning_rate", scale_learning_rate),
            ("reconstruction_passes", reconstruction_passes),
        ):
            if value is not None and not 0 <= value < math.inf:
                raise QATError(f"{name}={value} cannot work: use zero or a positive number.")
        self.calibration_tokens = calibration_tokens
        self.reconstruction_passes = reconstruction_passes
        self.scale_learning_rate = scale_learning_rate
        self._holding: list[TrainableLayer] = []

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        trainable_layers(context["model"])
        check_arguments(args)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        check_arguments(args)
        model = context["model"]
        layers = trainable_layers(model).values()
        self._release()  # a step that ran out of memory is being tried again
        self._holding = _worth_holding(model, args)
        self._scale_rate = ScaleRate(model, context["optimizer"], self.scale_learning_rate)
        if (
            self.calibration_tokens
            and state.global_step == 0
            and not all(layer.calibrated for layer in layers)
        ):
            with computing_in(compute_dtype(args), args.device):
                calibrate(
                    model,
                    _undisturbed(context["train_dataloader"]),
                    self.calibration_tokens,
                    self.reconstruction_passes,
                )
            if args.world_size > 1:
                _adopt_first_rank(model)

    def on_step_begin(self, *args: Any, **context: Any) -> None:
        for layer in self._holding:
            layer.held = {}

    def on_pre_optimizer_step(self, *args: Any, **context: Any) -> None:
        self._release()
        self._scale_rate.before_step()

    def on_optimizer_step(self, *args: Any, **context: Any) -> None:
        self._scale_rate.after_step()

    def on_train_end(self, *args: Any, **context: Any) -> None:
        self._release()

    def _release(self) -> None:
        for layer in self._holding:
            layer.held = None


def _worth_holding(model: nn.Module, args: TrainingArguments) -> list[TrainableLayer]:
    """Micro-batches share one quantized copy of the weights, if there is room and none is being spared."""
    if args.gradient_accumulation_steps == 1 or args.torch_compile or model.is_gradient_checkpointing:
        return []
    layers = trainable_layers(model).values()
    projections = [
        layer for layer in layers if not isinstance(layer, nn.Embedding) and not layer.has_frozen_base
    ]
    size = compute_dtype(args).itemsize * sum(layer.latent.numel() for layer in projections)
    return projections if size <= working_memory(args.device) else []


def compute_dtype(args: TrainingArguments) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision, torch.float32)


def check_arguments(args: TrainingArguments) -> None:
    if args.n_gpu > 1:
        raise QATError("QAT cannot run under DataParallel: choose one GPU with CUDA_VISIBLE_DEVICES=0.")
    if args.fsdp or args.deepspeed:
        raise QATError("QAT does not support FSDP or DeepSpeed: train without them.")
    if any(kind in args.optim for kind in ("schedule_free", "lomo", "layerwise")):
        raise QATError(f"optim={args.optim} cannot give the scales their own rate: use AdamW or Adafactor.")


def _undisturbed(loader: Any) -> Iterable[dict[str, Tensor]]:
    """Accelerate's wrapper would stay registered as active if we left it midway."""
    return getattr(loader, "base_dataloader", loader)


def _adopt_first_rank(model: nn.Module) -> None:
    """Each rank calibrated on its own batches, and data parallelism needs equal weights."""
    for parameter in model.parameters():
        torch.distributed.broadcast(parameter.detach(), src=0)
