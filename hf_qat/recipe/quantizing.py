"""The job that calibrates and trains a quantized model."""

import statistics
from dataclasses import replace
from functools import partial

from torch import nn
from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.calibration.calibrate import calibrate_keeping, observe
from hf_qat.calibration.ranges import OBSERVED_TOKENS, lacks_ranges
from hf_qat.data.batching import Batch, calibration_batches
from hf_qat.data.cache import Rows
from hf_qat.data.tokenizing import added_bos
from hf_qat.formats.blocks import BlockFiles
from hf_qat.formats.lineage import note_training
from hf_qat.layers.base import QuantizedLayer, find_blocks, find_layers
from hf_qat.layers.paging import holding
from hf_qat.layers.summary import expected_bytes
from hf_qat.layers.trainable import trainable_layers
from hf_qat.loading.config import QATConfig
from hf_qat.log import logger
from hf_qat.recipe.budget import calibration_tokens
from hf_qat.recipe.float_twin import check_float_twin, train_float_twin
from hf_qat.recipe.job import TRAINED, BaseJob
from hf_qat.recipe.models import load_student
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.sizing import SizeLimit
from hf_qat.recipe.supervisor import Diverged
from hf_qat.recipe.trainers import quantized_trainer
from hf_qat.reporting.table import TWIN
from hf_qat.training.plugin import QuantizerPlugin
from hf_qat.training.rates import distillation_rate

_INPUT = "input"


class Job(BaseJob):
    def __init__(self, settings: Settings, script: str = "hf-qat train") -> None:
        options = settings.options
        self._plugin = QuantizerPlugin(calibration_tokens=0, scale_learning_rate=options.scale_learning_rate)
        super().__init__(settings, script)
        self._plugin.only_distils = self.settings.options.objective == "distill"
        if options.compare_float:
            check_float_twin(self._prepared)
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

    def prepare_data(self) -> tuple[Rows, Rows]:
        self._rows, held_out = super().prepare_data()
        if self.settings.options.compare_float:  # now, while no other model is in memory
            self._show_float_twin(self._rows, held_out)
        return self._rows, held_out

    def load_model(self) -> PreTrainedModel:
        config = self.settings.quantization
        model = self._load(config.replace(overrides=self._output.progress.get("overrides", config.overrides)))
        if self._size_limit is not None and "overrides" not in self._output.progress:
            with self._computing():
                mixture = self._size_limit.fit(model, self._rows, self._stages.measure(model))
            mixture = ranks.gathered(mixture)[0]
            self._output.note(overrides=(mixture or config).overrides)
            if mixture is not None:
                del model
                model = self._load(mixture)
        self._stages.record(_INPUT if _is_calibrated(model) else "round-to-nearest", model)
        return model

    def calibrate(self, model: PreTrainedModel, rows: Rows) -> None:
        if _is_calibrated(model) or self._stages.is_done(TRAINED):
            return
        files = BlockFiles(self._output.work / "calibrated")
        if not files.restore_all(model):
            options, tokenizer = self.settings.options, self._prepared.model.tokenizer
            tokens = calibration_tokens(options, len(rows.tokens))
            # Chats all open alike, but distillation also keeps the model's plain text, which may lack a BOS.
            opens_freely = options.objective == "distill" and added_bos(tokenizer) is None
            with self._computing():
                calibrate_keeping(
                    files, model, self._own_batches(rows, tokens), tokens, any_first_token=opens_freely
                )
            files.keep_the_rest(model)
        self._stages.record("calibrated", model)

    def train(self, model: PreTrainedModel, rows: Rows, held_out: Rows) -> None:
        supervisor, trained, options = self._supervisor(), None, self.settings.options
        distils = options.objective == "distill"
        if distils and self._stages.is_done(_INPUT) and self._prepared.teacher is self._prepared.model:
            logger.warning(
                "%s keeps its scheme and is its own teacher, so its weights stay as they are: "
                "to change them, give --bits, --objective finetune or --teacher.",
                self._prepared.model.name,
            )
        elif not self._stages.is_done(TRAINED):
            note_training(model, learns_data=not distils, has_other_teacher=options.teacher is not None)
            if distils:
                _freeze_float_tables(model)
                self._arguments.learning_rate = self.settings.training.get("learning_rate") or _rate(model)
            callbacks, loss = [self._plugin, supervisor], (self._teacher_head(), options.distill_weight)
            trained = self._run(
                quantized_trainer(model, self._arguments, (rows, held_out), callbacks, *loss, self._layout),
                supervisor,
            )
        self._record_trained(trained, supervisor)

    def _show_float_twin(self, rows: Rows, held_out: Rows) -> None:
        prepared = self._prepared
        train = partial(train_float_twin, prepared, (rows, held_out), self._teacher_head(), self._signals)
        try:
            self._stages.show(
                TWIN, train, expected_bytes(prepared.model.skeleton, None, prepared.model.dtype)
            )
        except Diverged as error:
            logger.warning(
                "In float, the loss ran away at step %d, so the table has no such row.", error.step
            )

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
                observe(model, self._own_batches(self._rows, OBSERVED_TOKENS))
        return model

    def _own_batches(self, rows: Rows, tokens: int) -> list[Batch]:
        share = ranks.index(), ranks.count()
        return calibration_batches(rows, self._arguments.per_device_train_batch_size, tokens, share)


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
