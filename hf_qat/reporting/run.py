"""The record of a finished run. The card, the report and the comparison of runs are all made from it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from hf_qat.errors import QATError
from hf_qat.evaluation.scoring import Scores
from hf_qat.layers.summary import megabytes
from hf_qat.reporting.table import Result


@dataclass(frozen=True)
class Gate:
    name: str
    """`max_perplexity`, `max_kl`, or `max_size` in bytes."""
    limit: float
    value: float
    passed: bool

    def __str__(self) -> str:
        value, limit = (
            megabytes(int(figure)) if self.name == "max_size" else f"{figure:.5g}"
            for figure in (self.value, self.limit)
        )
        return f"{self.name} {'met' if self.passed else 'missed'}: {value} against a limit of {limit}"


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
    results: list[Result]
    """The float model first."""
    kept: str
    scored_on: str
    window_length: int
    gates: list[Gate] = field(default_factory=list)
    log_history: list[dict[str, Any]] = field(default_factory=list)
    layer_errors: dict[str, float] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """The recipe's flags, from which the command is written."""
    script: str = "hf-qat train"
    """Or a recipe, such as `recipes/int4.py`."""
    exports: list[str] = field(default_factory=list)
    is_baseline: bool = False

    @property
    def result(self) -> Result:
        """Of the stage that was kept."""
        return next(result for result in reversed(self.results) if result.stage == self.kept)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Run":
        """Keys that are not fields are ignored, so the record may share its file."""
        try:
            values = {each.name: record[each.name] for each in fields(cls) if each.name in record}
            values["results"] = [Result(**{**r, "scores": Scores(**r["scores"])}) for r in record["results"]]
            values["gates"] = [Gate(**gate) for gate in record.get("gates", [])]
            values["samples"] = [Sample(**sample) for sample in record.get("samples", [])]
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise QATError(f"The record of the run is incomplete ({error}): run the recipe again.") from error
