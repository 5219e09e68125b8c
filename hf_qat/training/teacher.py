"""The teacher that `QATTrainer` distils from: which model it is, and how it is run."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedModel

from hf_qat.calibration.batches import is_causal_lm
from hf_qat.errors import QATError
from hf_qat.integrations.peft.float_adapters import ADAPTED, absorb_adapters, merge_student_adapters
from hf_qat.integrations.transformers.load import load_float
from hf_qat.layers.head import Head, HeadSplit
from hf_qat.layers.shards import is_sharded, stock_class
from hf_qat.layers.states import make_float
from hf_qat.layers.trainable import trainable_layers
from hf_qat.log import logger
from hf_qat.serialization.classes import load_config, saved_class
from hf_qat.serialization.lineage import CONTINUED_FROM, default_teacher, is_fine_tuned
from hf_qat.serialization.source import Source


class LiveTeacher:
    """A float model that runs on each batch, where the recipe reads a cache of its hidden states."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model.eval()
        self._split = HeadSplit(model, enabled=is_causal_lm(model) and not is_sharded(model))

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Any]) -> tuple[Tensor, Head]:
        """The last hidden states, and the head that turns them into logits."""
        return self._split.read(self.model, send_to_device(inputs, self.model.device))


def make_teacher(
    student: PreTrainedModel, teacher: PreTrainedModel | str | os.PathLike[str] | None, only_distils: bool
) -> LiveTeacher:
    """Resolves `QATTrainer`'s `teacher` argument. `only_distils` says that the loss has no task term."""
    if teacher is student:
        raise QATError(
            "The teacher is the student itself: pass teacher=None to distil from its float weights."
        )
    if teacher is None:
        untouched = not any(layer.calibrated for layer in trainable_layers(student).values())
        if untouched and student.hf_quantizer.starts_from_float and not is_sharded(student):
            return LiveTeacher(_float_copy(student))
        model = _load_like(student, source := _default_source(student, only_distils))
        if source.manifest is None or ADAPTED not in source.manifest.settings:
            merge_student_adapters(student, model)
    elif isinstance(teacher, str | os.PathLike):
        model = _load_named(student, student.hf_quantizer.source.beside(os.fspath(teacher)))
    else:
        model = teacher
    return LiveTeacher(model.to(student.device) if model.device.type == "cpu" else model)


def _default_source(student: PreTrainedModel, only_distils: bool) -> Source:
    """The default teacher's source: the original float model, unless that would undo a fine-tune."""
    source, manifest = student.hf_quantizer.source, student.hf_quantizer.manifest
    saved = source.manifest
    if only_distils and student.hf_quantizer.has_learned_data:
        raise QATError(
            "The model has been fine-tuned since it was loaded, and distilling towards its source would undo "
            "that: pass a teacher=, such as the fine-tuned model's folder."
        )
    if saved is None:
        return source.float_source()
    # A run that began from the float model and goes on from a checkpoint keeps its teacher.
    is_resumed = saved.layout == "checkpoint" and saved.schemes == manifest.schemes
    if is_resumed and CONTINUED_FROM not in saved.settings and not (only_distils and is_fine_tuned(saved)):
        return source.float_source()
    if (teacher := default_teacher(source)) is source:
        logger.info("The teacher is %s, as it was saved.", source.name)
    return teacher


def _load_named(student: PreTrainedModel, source: Source) -> PreTrainedModel:
    """Loads a teacher with the student's class or, if it is of another architecture, with its own."""
    saved = source.config()
    text_part = saved.get("text_config") or saved
    if student.config.model_type in (saved.get("model_type"), text_part.get("model_type")):
        return load_float(source, stock_class(student))
    return load_float(source, None if is_causal_lm(student) else saved_class(source, load_config(source)))


def _load_like(student: PreTrainedModel, source: Source) -> PreTrainedModel:
    """Loads a float model with the student's config, which `from_pretrained` may have overridden."""
    config = copy.deepcopy(student.config)
    vars(config).pop("quantization_config", None)
    vars(config).pop("distributed_config", None)
    try:
        return load_float(source, stock_class(student), config)
    except RuntimeError as error:  # how transformers reports mismatched shapes
        raise QATError(
            f"The model no longer has the shapes of {source.name}: pass a float model like it as teacher=."
        ) from error


def _float_copy(student: PreTrainedModel) -> PreTrainedModel:
    """An unquantized copy. Unlike a reload, it keeps a newly initialized head and any later edits."""
    model = copy.deepcopy(student)
    absorb_adapters(model)
    make_float(model)
    return model
