"""The job that fine-tunes in float, as the first of the phases and the teacher of the others."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel

from hf_qat.data.cache import Rows
from hf_qat.errors import QATError
from hf_qat.loading.config import QATConfig
from hf_qat.loading.load import load_float
from hf_qat.recipe.job import TRAINED, BaseJob
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.trainers import FloatTrainer


class BaselineJob(BaseJob):
    _is_float = True

    def __init__(self, settings: Settings, script: str = "recipes/baseline.py") -> None:
        for name in (
            *inspect.signature(QATConfig).parameters,
            "scale_learning_rate",
            "teacher",
            "compare_float",
        ):
            if name in settings.given:
                raise QATError(f"--{name} has no effect on the float baseline: drop it.")
        if settings.options.objective != "finetune":
            raise QATError("The float baseline has nothing to distil: drop --objective.")
        super().__init__(settings, script)
        if self._prepared.model.source.manifest is not None:
            raise QATError(f"{self._prepared.model.name} is quantized: give the baseline a float model.")
        if self._layout.is_split:
            raise QATError(
                "The float baseline runs on one device or data parallel: drop FSDP and the stages."
            )

    def load_model(self) -> PreTrainedModel:
        model = load_float(self._prepared.model.source).to(self._arguments.device)
        self._uses_cache = getattr(model.config, "use_cache", False)
        with self._as_its_source(model):
            self._stages.record("input", model)
        return model

    def train(self, model: PreTrainedModel, rows: Rows, held_out: Rows) -> None:
        supervisor, trained = self._supervisor(), None
        if not self._stages.is_done(TRAINED):
            data = (rows, self._teacher_head(), self.settings.options.distill_weight)
            trained = self._run(
                FloatTrainer(model, self._arguments, *data, eval_dataset=held_out, callbacks=[supervisor]),
                supervisor,
            )
        with self._as_its_source(model):
            self._record_trained(trained, supervisor)

    @contextmanager
    def _as_its_source(self, model: PreTrainedModel) -> Iterator[None]:
        """For saving in the source's dtype, while training needs fp32."""
        dtype, exact = self._prepared.model.dtype, {each: each.data for each in model.parameters()}
        model.config.use_cache = self._uses_cache  # Trainer switches it off
        for parameter in exact:
            parameter.data = parameter.data.to(dtype)
        try:
            yield
        finally:
            for parameter, data in exact.items():
                parameter.data = data
