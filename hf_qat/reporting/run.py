"""The record of a finished run. The card, the report and the comparison of runs are all made from it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hf_qat.errors import QATError
from hf_qat.evaluation.findings import Findings
from hf_qat.evaluation.scores import Scores
from hf_qat.layers.summary import megabytes
from hf_qat.reporting.table import TRAINED, Result, Table


@dataclass(frozen=True)
class Gate:
    name: str
    """`max_perplexity`, `max_kl`, or `max_size` in bytes."""
    limit: float
    value: float
    passed: bool
    scored_on: str | None = None
    """The file that it was checked on, where there are several."""

    def __str__(self) -> str:
        value, limit = (
            megabytes(int(figure)) if self.name == "max_size" else f"{figure:.5g}"
            for figure in (self.value, self.limit)
        )
        outcome = ("met" if self.passed else "missed") + (f" on {self.scored_on}" if self.scored_on else "")
        return f"{self.name} {outcome}: {value} against a limit of {limit}"


@dataclass(frozen=True)
class Sample:
    prompt: str
    float_text: str
    text: str


@dataclass(frozen=True)
class Run:
    source: str
    """The float ancestor's Hub id, or the last part of its folder."""
    objective: str
    tables: list[Table]
    """A table for each scored file."""
    kept: str
    """The candidate that model selection chose."""
    window_length: int
    gates: list[Gate] = field(default_factory=list)
    log_history: list[dict[str, Any]] = field(default_factory=list)
    layer_errors: dict[str, float] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """The recipe's flags, from which the command is written."""
    script: str = "hf-qat train"
    """The command that was run, or a script such as `recipes/int4.py`."""
    hardware: str | None = None
    """The device and the version of torch, if the record has them."""
    exports: list[str] = field(default_factory=list)
    is_baseline: bool = False
    ran_away_at: int | None = None
    """The step at which the loss ran away and training was stopped."""
    findings: Findings = field(default_factory=Findings)

    @property
    def result(self) -> Result:
        """The result of the candidate that was kept, on the first file."""
        return self.tables[0][self.kept]

    @property
    def shortfall(self) -> str | None:
        """Why a fine-tune did not learn all that it was given, if it did not."""
        if self.objective != "finetune" or (self.kept == TRAINED and self.ran_away_at is None):
            return None
        ran_away = f"the loss ran away at step {self.ran_away_at}"
        if self.kept == TRAINED:
            return f"The fine-tune is unfinished: {ran_away}, so the files hold an earlier checkpoint."
        cause = "training did not help on held-out data" if self.ran_away_at is None else ran_away
        return f"The fine-tune learned nothing: {cause}, so the files hold the model from before it."

    def to_dict(self) -> dict[str, Any]:
        """The first table's keys are at the top, where programs that read one file's scores look."""
        record = asdict(self)
        first, *others = record.pop("tables")
        return {**record, **first, "other_files": others}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Run":
        """Keys that are not fields are ignored, so the record may share its file."""
        try:
            values = {each.name: record[each.name] for each in fields(cls) if each.name in record}
            first = {"measure": f"windows of {record['window_length']} tokens", "digest": None, **record}
            values["tables"] = [_table(each) for each in (first, *record.get("other_files", []))]
            values["gates"] = [Gate(**gate) for gate in record.get("gates", [])]
            values["samples"] = [Sample(**sample) for sample in record.get("samples", [])]
            values["findings"] = Findings.from_dict(record.get("findings", {}))
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise QATError(f"The record of the run is incomplete ({error}): run the recipe again.") from error


def _table(record: Mapping[str, Any]) -> Table:
    results = [Result(**{**each, "scores": Scores(**each["scores"])}) for each in record["results"]]
    return Table(record["scored_on"], record["measure"], record["digest"], results)
