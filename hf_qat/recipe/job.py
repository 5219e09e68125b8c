"""The steps that every recipe has. Each one that an earlier run of the command finished is skipped."""

import gc
import math
import shutil
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedModel, set_seed

from hf_qat import ranks
from hf_qat.data.cache import Rows
from hf_qat.errors import QATError
from hf_qat.evaluation.findings import Findings
from hf_qat.evaluation.samples import generate_samples
from hf_qat.evaluation.scoring import Reference
from hf_qat.formats.ancestor import Ancestor
from hf_qat.formats.blocks import BlockFiles
from hf_qat.formats.upload_plan import Upload
from hf_qat.kernels.device import computing_in
from hf_qat.layers.head import Head
from hf_qat.log import logger
from hf_qat.recipe import delivery, reproducing
from hf_qat.recipe.evidence import RunEvidence
from hf_qat.recipe.models import load_teacher
from hf_qat.recipe.setting_up import Preparation
from hf_qat.recipe.settings import Settings
from hf_qat.recipe.stages import Stages, load_saved
from hf_qat.recipe.stopping import Signals
from hf_qat.recipe.supervisor import Diverged, Supervisor, writing_checkpoints
from hf_qat.reporting.run import Run, Sample
from hf_qat.reporting.table import SHIPPED, TRAINED
from hf_qat.training.arguments import compute_dtype
from hf_qat.training.parallel.splitting import Outline


class BaseJob:
    """Making one checks all that can be checked without weights. Entering it takes the output folder."""

    _is_float = False

    def __init__(self, settings: Settings, script: str = "hf-qat train") -> None:
        self._prepared = prepared = Preparation(settings, self._is_float)
        self.settings, self._script = prepared.settings, script
        self._arguments, self._output, self._layout = prepared.arguments, prepared.output, prepared.layout
        self._signals, self._cleanup = Signals(), ExitStack()
        self._evidence = RunEvidence(prepared)

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.enter_context(self._signals.handled())
            cleanup.callback(self._output.close)
            self._record = self._prepared.open_output()
            self._cleanup = cleanup.pop_all()
        if self.is_finished:
            logger.info("%s holds the result of this run already.", self._output.path)
        else:
            self._prepared.announce()
        set_seed(self._arguments.seed)
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @property
    def is_finished(self) -> bool:
        return self._record is not None

    def prepare_data(self) -> tuple[Rows, Rows]:
        """The training and held-out rows. All that is needed of the teacher is kept, and it is let go."""
        prepared, mode = self._prepared, self.settings.quantization.train_mode
        teacher = load_teacher(prepared.teacher.source, mode, self._arguments.device, self._pages("teacher"))
        if self._layout.stages > 1:
            Outline(teacher)  # for its errors
        with self._computing():
            share = (ranks.index(), ranks.count())
            training, held_out = prepared.corpus.complete(
                teacher, share, ranks.wait, prepared.teacher_identity
            )
        files = [
            prepared.measure.held_out(prepared.corpus.held_out_sequences(held_out)),
            *prepared.eval_files,
        ]
        self._reference = Reference(teacher, files, shared=True)
        objective = self.settings.options.objective
        self._stages = Stages(
            self._output, prepared.model.source, prepared.teacher, self._reference, objective
        )
        self._stages.catch_up(self._arguments.device)
        self._output.once("samples", partial(ranks.first_does, partial(self._samples, teacher)))
        if ranks.is_first() and (pages := self._pages("teacher")):
            shutil.rmtree(pages, ignore_errors=True)
        if (source := prepared.model.source).manifest is not None:
            del teacher
            gc.collect()  # a loaded model refers to itself
            self._stages.show(
                SHIPPED, lambda: load_saved(source, self._arguments.device), source.weight_bytes()
            )
        return training, held_out

    def finish(self) -> None:
        """Moves the best stage into the output folder, prints the table, checks the gates and uploads."""
        if self._record is None and self._stages.kept is None:
            raise QATError(f"{self._prepared.model.name} holds NaN or infinity: use a sound model.")
        findings = (
            Run.from_dict(self._record).findings if self._record else self._evidence.worst(self._stages)
        )
        self._evidence.prepare(findings)
        # The others do not wait for the first rank: an export or an upload may outlast their patience.
        ranks.wait()
        if not ranks.is_first():
            return
        record = self._record or self._deliver(findings)
        run = Run.from_dict(record)
        gates, findings = delivery.gates_of(self.settings.options, run), self._evidence.complete(findings)
        if (gates, findings) != (run.gates, run.findings) or not delivery.is_described(self._output.path):
            run = replace(run, gates=gates, findings=findings)
            delivery.describe(self._output.path, run, self._prepared.model.source.ancestor)
            self._output.amend({**record, **run.to_dict()})
        delivery.announce(self._output.path, run)
        self._evidence.announce(findings)
        repository = self._prepared.repository
        delivery.require_success(run, repository is not None)
        if repository is not None:
            self._cleanup.close()  # so that an interrupted upload prints the command that retries it
            repository.upload(Upload(self._output.path, written=self._prepared.model.source.side_files))
            print(f"Pushed to {repository.name}")

    def _teacher_head(self) -> Head | None:
        """None where the loss has no KL in it."""
        if not self.settings.options.distill_weight:
            return None
        with self._computing():
            return self._reference.head.for_softmax()

    def _supervisor(self) -> Supervisor:
        starting_loss = math.inf if self._stages.kept is None else self._stages.of_kept("loss")
        return Supervisor(self._output, self._signals, starting_loss, self.settings.training)

    def _run(self, trainer: Any, supervisor: Supervisor) -> PreTrainedModel | None:
        """The trained model. If the loss ran away, that of the last good checkpoint, if there is one."""
        trainer.supervisor, is_sound = supervisor, True
        try:
            with self._signals.deferred(), writing_checkpoints(self._output.path):
                trainer.go_on_from(supervisor.checkpoint())
        except Diverged as error:
            self._output.note(ran_away_at=error.step)
            # A step's loss is that of the weights from the step before.
            good = supervisor.checkpoint(before=error.step - 1)
            logger.warning(
                "The loss ran away at step %d and reached %.3g, so training goes back to %s and ends: "
                "lower --learning_rate.",
                *(error.step, error.loss, Path(good).name if good else "its start"),
            )
            if is_sound := good is not None:
                trainer.restore(good)
        self._output.note(log_history=ranks.gathered(trainer.state.log_history)[0])
        model = trainer.release(BlockFiles(self._output.work / TRAINED))
        return model if is_sound else None

    def _record_trained(self, model: PreTrainedModel | None, supervisor: Supervisor) -> None:
        gc.collect()  # the optimizer's state makes room for the saved model
        self._stages.record(TRAINED, model)
        supervisor.remove_unwanted()

    def _deliver(self, findings: Findings) -> dict[str, Any]:
        options, progress, kept = self.settings.options, self._output.progress, str(self._stages.kept)
        folder = self._stages.folder(kept)
        ours = dict(self._samples(self._stages.load(kept, self._arguments.device)))
        gc.collect()  # Windows does not move a file that is mapped
        source = self._prepared.model.source
        run = Run(
            source=(source.ancestor or Ancestor("")).name,
            objective=options.objective,
            tables=self._stages.tables,
            kept=kept,
            window_length=self._prepared.length,
            log_history=progress.get("log_history", []),
            layer_errors=self._stages.of_kept("layer_errors"),
            samples=[
                Sample(prompt, text, ours[prompt]) for prompt, text in progress["samples"] if prompt in ours
            ],
            settings=self._public_settings(),
            script=reproducing.launch_command(self._prepared, self._script),
            hardware=reproducing.hardware(self._prepared),
            exports=delivery.write_exports(source.beside(folder), self.settings.quantization.target),
            is_baseline=self._is_float,
            findings=findings,
            ran_away_at=progress.get("ran_away_at"),
        )
        run = replace(run, gates=delivery.gates_of(options, run))
        delivery.describe(folder, run, source.ancestor)
        return self._output.finish(folder, run.to_dict())

    def _samples(self, model: PreTrainedModel) -> list[tuple[str, str]]:
        return generate_samples(model, self._prepared.model.tokenizer)

    def _pages(self, name: str) -> Path | None:
        return self._output.work / name if self._layout.is_split else None

    def _computing(self) -> AbstractContextManager[object]:
        return computing_in(compute_dtype(self._arguments), self._arguments.device)

    def _public_settings(self) -> dict[str, Any]:
        return reproducing.repeatable_settings(self._prepared, self._is_float)
