"""The job that calibrates and trains a quantized model."""

import statistics
from dataclasses import replace

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.calibrate import calibrate_keeping, observe
from hf_qat.calibration.ranges import lacks_ranges
from hf_qat.data.cache import Rows
from hf_qat.formats.blocks import BlockFiles
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.paging import holding
from hf_qat.layers.trainable import trainable_layers
from hf_qat.loading.config import QATConfig
from hf_qat.recipe.budget import calibration_tokens
from hf_qat.recipe.job import TRAINED, BaseJob
from hf_qat.recipe.models import load_student
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.sizing import SizeLimit
from hf_qat.recipe.trainers import quantized_trainer
from hf_qat.training.plugin import QuantizerPlugin
from hf_qat.training.rates import distillation_rate


class Job(BaseJob):
    def __init__(self, settings: Settings, script: str = "hf-qat train") -> None:
        options = settings.options
        self._plugin = QuantizerPlugin(calibration_tokens=0, scale_learning_rate=options.scale_learning_rate)
        super().__init__(settings, script)
        self._plugin.only_distils = self.settings.options.objective == "distill"
        self._size_limit = None
        if options.max_size is not None:
            self._size_limit = SizeLimit(options.max_size, self._prepared.model, self.settings.quantization)

    def run(self) -> None:
        """All the steps, as `recipes/int4.py` spells them out."""
        if not self.is_finished:
            training_rows, held_out_rows = self.prepare_data()
            model = self.load_model()
            self.calibrate(model, training_rows)
            self.train(model, training_rows, held_out_rows)
        self.finish()

    def load_model(self) -> PreTrainedModel:
        config = self.settings.quantization
        model = self._load(config.replace(overrides=self._output.progress.get("overrides", config.overrides)))
        if self._size_limit is not None and "overrides" not in self._output.progress:
            with self._computing():
                mixture = self._size_limit.fit(model, self._own_rows(), self._stages.measure(model))
            mixture = ranks.gathered(mixture)[0]
            self._output.note(overrides=(mixture or config).overrides)
            if mixture is not None:
                del model
                model = self._load(mixture)
        self._stages.record("input" if _is_calibrated(model) else "round-to-nearest", model)
        return model

    def calibrate(self, model: PreTrainedModel, rows: Rows) -> None:
        if _is_calibrated(model) or self._stages.is_done(TRAINED):
            return
        files = BlockFiles(self._output.work / "calibrated")
        if not files.restore_all(model):
            tokens = calibration_tokens(self.settings.options, rows.tokens.numel())
            with self._computing():
                calibrate_keeping(files, model, self._own_batches(), tokens)
            files.keep_the_rest(model)
        self._stages.record("calibrated", model)

    def train(self, model: PreTrainedModel, rows: Rows, held_out: Rows) -> None:
        supervisor, trained, head = self._supervisor(), None, None
        if not self._stages.is_done(TRAINED):
            if self.settings.options.objective == "distill":
                with self._computing():
                    head = self._reference.head.for_softmax()
                _freeze_float_tables(model)
                self._arguments.learning_rate = self.settings.training.get("learning_rate") or _rate(model)
            callbacks = [self._plugin, supervisor]
            trained = self._run(
                quantized_trainer(model, self._arguments, (rows, held_out), callbacks, head, self._layout),
                supervisor,
            )
        self._record_trained(trained, supervisor)

    def _load(self, quantization: QATConfig) -> PreTrainedModel:
        source, device = self._prepared.model.source, self._arguments.device
        model = load_student(source, quantization, device, self._pages("rounded"))
        quantizer = model.hf_quantizer
        recorded = {**quantizer.manifest.settings, "recipe": self._public_settings()}
        quantizer.manifest = replace(quantizer.manifest, settings=recorded)
        if self._layout.stages > 1:
            model.config.update({"pipeline_stages": self._layout.stages, "replicas": self._layout.replicas})
        else:  # they would describe an earlier phase
            for key in ("pipeline_stages", "replicas"):
                vars(model.config).pop(key, None)
        if lacks_ranges(model):
            with self._computing():
                observe(model, self._own_batches())
        return model

    def _own_rows(self) -> Tensor:
        return self._training_rows[ranks.index() :: ranks.count()]

    def _own_batches(self) -> tuple[Tensor, ...]:
        return self._own_rows().split(self._arguments.per_device_train_batch_size)


def _is_calibrated(model: nn.Module) -> bool:
    return all(layer.calibrated for layer in trainable_layers(model).values())


def _rate(model: PreTrainedModel) -> float:
    """The median over the blocks, which may be in memory only one at a time."""
    rates = []
    for block in find_blocks(model).values():
        if find_layers(block, QuantizedLayer):
            with holding(block):
                rates.append(distillation_rate(block))
    return statistics.median(rates) if rates else distillation_rate(model)


def _freeze_float_tables(model: PreTrainedModel) -> None:
    """They equal the teacher's already, and their gradients are the largest tensors of a step."""
    for module in model.modules():
        is_table = isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
        if is_table and not isinstance(module, QuantizedLayer):
            module.requires_grad_(False)
