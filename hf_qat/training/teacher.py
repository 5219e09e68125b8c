"""Where the outputs that a student is held to come from."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.data.cache import TEACHER_FEATURES
from hf_qat.errors import QATError
from hf_qat.layers.float_adapters import absorb_adapters, adapt_like
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.layers.sharding import is_sharded, stock_class
from hf_qat.layers.states import make_float
from hf_qat.layers.trainable import trainable_layers
from hf_qat.loading.load import load_float


class LiveTeacher:
    """Runs a float model on each batch."""

    def __init__(self, model: PreTrainedModel, is_causal: bool) -> None:
        self.model = model.eval()
        self._split = HeadSplit(model, enabled=is_causal and not is_sharded(model))

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Head]:
        on_device = {k: v.to(self.model.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        return self._split.read(self.model, on_device)


class CachedTeacher:
    """Takes the teacher's features from the batch, so that only its head is in memory."""

    def __init__(self, head: Head) -> None:
        self.head = head.detached()

    def __call__(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Head]:
        return inputs[TEACHER_FEATURES], self.head


def make_teacher(
    student: PreTrainedModel, teacher: PreTrainedModel | str | os.PathLike[str] | None, is_causal: bool
) -> LiveTeacher:
    if teacher is student:
        raise QATError(
            "The teacher is the student itself: pass teacher=None to distil from its float weights."
        )
    if teacher is None:
        untouched = not any(layer.calibrated for layer in trainable_layers(student).values())
        if untouched and student.hf_quantizer.starts_from_float and not is_sharded(student):
            return LiveTeacher(_float_copy(student), is_causal)
        adapt_like(student, model := _ancestor(student))
    elif isinstance(teacher, str | os.PathLike):
        model = load_float(student.hf_quantizer.source.beside(os.fspath(teacher)), stock_class(student))
    else:
        model = teacher
    return LiveTeacher(model.to(student.device) if model.device.type == "cpu" else model, is_causal)


def _ancestor(student: PreTrainedModel) -> PreTrainedModel:
    """With the student's config, which `from_pretrained` may have been told to change."""
    source, config = student.hf_quantizer.source.float_source(), copy.deepcopy(student.config)
    vars(config).pop("quantization_config", None)
    vars(config).pop("distributed_config", None)
    try:
        return load_float(source, stock_class(student), config)
    except RuntimeError as error:  # as transformers reports other shapes
        raise QATError(
            f"The model no longer has the shapes of {source.name}: pass a float model like it as teacher=."
        ) from error


def _float_copy(student: PreTrainedModel) -> PreTrainedModel:
    """Unlike loading it again, a copy keeps a freshly initialised head and any edit made since loading."""
    model = copy.deepcopy(student)
    absorb_adapters(model)
    make_float(model)
    return model
