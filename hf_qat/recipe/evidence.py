"""The last step of a run: answers and tasks. The model is in the output folder by then, whatever happens."""

import shutil
from functools import partial

from transformers import PreTrainedModel

from hf_qat import ranks
from hf_qat.errors import QATError
from hf_qat.evaluation.examiner import Examiner
from hf_qat.evaluation.findings import Findings
from hf_qat.evaluation.worst import worst_chats
from hf_qat.log import logger, say
from hf_qat.recipe.models import load_teacher
from hf_qat.recipe.setting_up import Preparation
from hf_qat.recipe.stages import Stages, load_saved
from hf_qat.reporting.findings import tasks_text


class RunEvidence:
    """All ranks make one, which checks the flags, and `prepare` it. The first alone completes it."""

    def __init__(self, prepared: Preparation) -> None:
        self._prepared, self._pages = prepared, prepared.output.path / ".reference"
        self._load_reference = partial(
            load_teacher,
            prepared.teacher.source,
            prepared.settings.quantization.train_mode,
            prepared.arguments.device,
        )
        self._paged: PreTrainedModel | None = None
        self._failure: QATError | None = None
        ranks.first_does(self._check)

    def worst(self, stages: Stages) -> Findings:
        """The kept model's worst chats in each scored file, still to be answered."""
        objective, tokenizer = self._prepared.settings.options.objective, self._prepared.model.tokenizer
        questions = []
        for file, table in zip(stages.files, stages.tables, strict=True):
            scores = (table[str(stages.kept)].scores, table.reference.scores)
            questions += worst_chats(file, *scores, objective, tokenizer)
        return Findings(unanswered=questions)

    def prepare(self, findings: Findings) -> None:
        """A reference that no process can hold is paged from files, which all ranks must help to write."""
        if self._prepared.layout.is_split and ranks.first_does(lambda: self._examiner.lacking(findings)):
            self._paged = self._load_reference(self._pages)

    def complete(self, findings: Findings) -> Findings:
        """With what they lack. What fails is tried again by the next run of the command."""
        try:
            for part in self._examiner.lacking(findings):
                try:
                    findings = self._examiner.add(part, findings, self._model, self._reference)
                except QATError as error:
                    if part == "worst":  # nobody asked for them
                        logger.warning("%s The report goes without them.", error)
                    else:
                        self._failure = QATError(
                            f"{error} The model is saved in {self._prepared.output.path}: run the same "
                            f"command to try again, or drop --{part}."
                        )
        finally:
            self._paged = None
            shutil.rmtree(self._pages, ignore_errors=True)
        return findings

    def announce(self, findings: Findings) -> None:
        if findings.tasks:
            say(tasks_text(findings.tasks))
        if findings.prompts:
            say(f"\nThe report has both models' answers to your {len(findings.prompts)} prompt(s).")
        if self._failure is not None:
            raise self._failure

    def _check(self) -> None:
        options, model, teacher = (
            self._prepared.settings.options,
            self._prepared.model,
            self._prepared.teacher,
        )
        self._examiner = Examiner(options, options, model.tokenizer, [model.skeleton, teacher.skeleton])

    def _model(self) -> PreTrainedModel:
        saved = self._prepared.model.source.beside(self._prepared.output.path)
        return load_saved(saved, self._prepared.arguments.device)

    def _reference(self) -> PreTrainedModel:
        return self._load_reference(None) if self._paged is None else self._paged
