"""The steps of a run, in the order in which a recipe calls them."""

import gc
import shlex
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, set_seed

from hf_qat.calibration.calibrate import calibrate
from hf_qat.data.cache import Rows
from hf_qat.errors import QATError, first_line
from hf_qat.evaluation.scoring import Reference
from hf_qat.formats.folder import require_manifest
from hf_qat.formats.hub import HubRepository
from hf_qat.kernels.device import computing_in
from hf_qat.layers.base import QuantizedLayer
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import expected_bytes, gibibytes
from hf_qat.layers.trainable import trainable_layers
from hf_qat.loading.config import QATConfig
from hf_qat.loading.load import load_float, load_narrow, load_trainable
from hf_qat.log import logger
from hf_qat.recipe.arguments import check_checkpoint, training_arguments
from hf_qat.recipe.budget import calibration_tokens, training_tokens
from hf_qat.recipe.corpus import Corpus, evaluation_rows
from hf_qat.recipe.fitting import Fit
from hf_qat.recipe.output import OutputFolder
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.sizing import SizeLimit
from hf_qat.recipe.source import Source, open_source
from hf_qat.recipe.stages import Stages
from hf_qat.recipe.threads import undo_launchers_thread_limit
from hf_qat.reporting.card import write_card
from hf_qat.reporting.table import results_table
from hf_qat.training.plugin import QuantizerPlugin, compute_dtype
from hf_qat.training.rates import distillation_rate
from hf_qat.training.teacher import CachedTeacher
from hf_qat.training.trainer import QATTrainer


class Job:
    def __init__(self, settings: Settings) -> None:
        """Checks all that can be checked without weights. Only then does it touch the output folder."""
        options = settings.options
        self._source = open_source(options.model_name_or_path)
        self._teacher = _open_teacher(self._source, options.teacher)
        check_checkpoint(settings, make_plan(self._source.skeleton, settings.quantization))
        length = self._source.row_length(options.max_length)
        self._teacher.row_length(length)
        self.settings = settings = _fitted(settings, self._source)
        self._arguments = training_arguments(settings, length)
        if self._arguments.device.type == "cpu":
            undo_launchers_thread_limit()
        self._plugin = QuantizerPlugin(calibration_tokens=0, scale_learning_rate=options.scale_learning_rate)
        self._size_limit = None
        if options.max_size is not None:
            self._size_limit = SizeLimit(options.max_size, self._source, settings.quantization)
        inputs = [self._source.name, self._teacher.name]
        self._output = OutputFolder(
            self._arguments.output_dir, settings.deciding(), inputs, options.overwrite_output_dir
        )

        tokenizer = self._source.tokenizer
        tokens = training_tokens(options, self._arguments, length, self._load_teacher)
        data_seed = self._arguments.seed if self._arguments.data_seed is None else self._arguments.data_seed
        self._corpus = Corpus(options, tokenizer, length, tokens, data_seed)
        self._eval_rows = evaluation_rows(options, tokenizer, length)
        self._repository = self._open_repository() if settings.training.get("push_to_hub") else None
        self._output.open()
        self._corpus.announce()
        place = (self._arguments.device, compute_dtype(self._arguments), torch.get_num_threads())
        logger.info("Computing on %s in %s, with %d CPU threads.", *place)
        set_seed(self._arguments.seed)

    def prepare_data(self) -> tuple[Rows, Rows]:
        """The training and held-out rows. All that is needed of the teacher is kept, and it is let go."""
        teacher = self._load_teacher()
        with self._computing():
            training, held_out = self._corpus.complete(teacher)
        self._training_rows = training.tokens
        self._reference = Reference(teacher, held_out.tokens)
        reported = self._reference if self._eval_rows is None else Reference(teacher, self._eval_rows)
        float_bytes = expected_bytes(self._teacher.skeleton, None, self._teacher.dtype)
        objective = self.settings.options.objective
        self._stages = Stages(self._output.work, self._reference, reported, float_bytes, objective)
        return training, held_out

    def load_model(self) -> PreTrainedModel:
        gc.collect()  # a narrow teacher refers to itself
        model = self._load(self.settings.quantization)
        if self._size_limit is not None:
            with self._computing():
                mixture = self._size_limit.fit(model, self._training_rows, self._stages.measure(model))
            if mixture is not None:
                del model
                gc.collect()  # a prepared model refers to itself
                model = self._load(mixture)
        self._stages.record("input" if _is_calibrated(model) else "round-to-nearest", model)
        return model

    def calibrate(self, model: PreTrainedModel, rows: Rows) -> None:
        if not _is_calibrated(model):
            batches = DataLoader(Rows(rows.tokens), self._arguments.per_device_train_batch_size)
            tokens = calibration_tokens(self.settings.options, rows.tokens.numel())
            with self._computing():
                calibrate(model, batches, max_tokens=tokens)
            self._stages.record("calibrated", model)

    def train(self, model: PreTrainedModel, rows: Rows, held_out: Rows) -> None:
        distils = self.settings.options.objective == "distill"
        if distils:
            _freeze_float_tables(model)
            self._arguments.learning_rate = self.settings.training.get(
                "learning_rate", distillation_rate(model)
            )
        trainer = QATTrainer(
            model,
            self._arguments,
            train_dataset=rows,
            eval_dataset=held_out,
            callbacks=[self._plugin],
            teacher=CachedTeacher(self._reference.head) if distils else None,
            distill_weight=float(distils),
        )
        trainer.train(resume_from_checkpoint=self._arguments.resume_from_checkpoint)
        trainer.accelerator.free_memory()
        del trainer
        gc.collect()  # the optimizer's state makes room for the saved model
        self._stages.record("trained", model)

    def finish(self) -> None:
        """Moves the best stage into the output folder, prints the table, and uploads if asked to."""
        kept, results = self._stages.kept, self._stages.results
        if kept is None:
            raise QATError(f"{self._source.name} holds NaN or infinity: use a sound model.")
        eval_file = self.settings.options.eval_file
        text = Path(eval_file).name if eval_file else "held-out text"
        self._output.write_record(
            kept.folder, kept=kept.stage, scored_on=text, results=list(map(asdict, results))
        )
        write_card(
            kept.folder, require_manifest(kept.folder), results, kept.stage, text, self._public_settings()
        )
        names = self._output.finish(kept.folder)
        print(f"\nScored on {text}, from the saved files:\n\n{results_table(results)}\n")
        print(f"Kept the {kept.stage} model, the best on held-out text, in {self._output.path}")
        if self._repository is not None:
            self._upload(self._repository, names)

    def _load_teacher(self) -> PreTrainedModel:
        load = load_float if self.settings.quantization.train_mode == "full" else load_narrow
        return load(self._teacher.name).to(self._arguments.device)

    def _load(self, quantization: QATConfig) -> PreTrainedModel:
        model = load_trainable(self._source.name, quantization).to(self._arguments.device)
        quantizer = model.hf_quantizer
        recorded = {**quantizer.manifest.settings, "recipe": self._public_settings()}
        quantizer.manifest = replace(quantizer.manifest, settings=recorded)
        return model

    def _computing(self) -> AbstractContextManager[object]:
        return computing_in(compute_dtype(self._arguments), self._arguments.device)

    def _public_settings(self) -> dict[str, Any]:
        chosen = {"train_tokens": self._corpus.training_tokens, "seed": self._arguments.seed}
        return {**self.settings.public(), "objective": self.settings.options.objective, **chosen}

    def _open_repository(self) -> HubRepository:
        arguments = self._arguments
        name = arguments.hub_model_id or self._output.path.resolve().name
        try:
            return HubRepository(name, arguments.hub_token, arguments.hub_private_repo)
        except Exception as error:  # the client's HTTP library has kinds of its own
            raise QATError(
                f"Cannot push to {name} ({first_line(error)}): run `hf auth login`, or change --hub_model_id."
            ) from error

    def _upload(self, repository: HubRepository, names: list[str]) -> None:
        try:
            repository.upload(self._output.path, names, revision=self._arguments.hub_revision)
        except Exception as error:
            patterns = [word for name in names for word in ("--include", name)]
            retry = shlex.join(["hf", "upload", repository.name, str(self._output.path), *patterns])
            raise QATError(
                f"The model is saved, but its upload failed ({first_line(error)}): run {retry}"
            ) from error
        print(f"Pushed to {repository.name}")


def _fitted(settings: Settings, source: Source) -> Settings:
    fit = Fit(settings, source.skeleton)
    setup = fit.choose()
    fit.require_disk(setup)
    if setup != fit.asked:
        logger.info("To fit in %s, using %s.", gibibytes(fit.memory), setup.flags())
    return fit.settings_for(setup)


def _open_teacher(source: Source, name: str | None) -> Source:
    if name is None and source.manifest is None:
        return source
    try:
        teacher = open_source(name or str(source.manifest and source.manifest.base_model))
    except QATError as error:
        if name is not None:
            raise
        raise QATError(
            f"The float model behind {source.name} cannot be found: name it with --teacher."
        ) from error
    source.require_same_vocabulary(teacher)
    return teacher


def _is_calibrated(model: nn.Module) -> bool:
    return all(layer.calibrated for layer in trainable_layers(model).values())


def _freeze_float_tables(model: PreTrainedModel) -> None:
    """They equal the teacher's already, and their gradients are the largest tensors of a step."""
    for module in model.modules():
        is_table = isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
        if is_table and not isinstance(module, QuantizedLayer):
            module.requires_grad_(False)
