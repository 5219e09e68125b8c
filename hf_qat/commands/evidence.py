"""What `--prompts` and `--tasks` add to `hf-qat eval`."""

import argparse
import math
from dataclasses import asdict
from typing import Any

from hf_qat.commands.scoring import Opened, flags_of
from hf_qat.data.readers.reading import Reading
from hf_qat.errors import QATError
from hf_qat.evaluation.evidence import Evidence
from hf_qat.evaluation.examiner import Examiner
from hf_qat.evaluation.findings import Findings
from hf_qat.log import say
from hf_qat.reporting.findings import answers_text, tasks_text


class EvalEvidence:
    """Making one checks the flags. Without them it does nothing."""

    def __init__(self, arguments: argparse.Namespace, model: Opened, reference: Opened | None) -> None:
        flags = flags_of(Evidence, arguments)
        if reference is None and (flags.prompts or flags.tasks):
            raise QATError("--prompts and --tasks compare two models: name the other with --reference.")
        self._model, self._reference = model, reference or model
        model.require_same_vocabulary(self._reference)
        skeletons = [model.skeleton, self._reference.skeleton]
        self._examiner = Examiner(flags, flags_of(Reading, arguments), model.tokenizer, skeletons)

    def show(self) -> None:
        findings = self._findings()
        if findings.prompts:
            say(answers_text(findings.prompts))
        if findings.tasks:
            say(tasks_text(findings.tasks))

    def to_json(self) -> dict[str, Any]:
        """The keys `prompts` and `tasks`, where they were asked for. A figure that is not finite is None."""
        findings = self._findings()
        keys = ("place", "prompt", "expected", "reference", "model")
        prompts = [{key: each[key] for key in keys} for each in map(asdict, findings.prompts)]
        tasks = [{key: _finite(value) for key, value in asdict(each).items()} for each in findings.tasks]
        return {key: found for key, found in (("prompts", prompts), ("tasks", tasks)) if found}

    def _findings(self) -> Findings:
        findings = Findings()
        for part in self._examiner.lacking(findings):
            findings = self._examiner.add(part, findings, self._model.load, self._reference.load)
        return findings


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
