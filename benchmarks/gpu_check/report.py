"""The results, as a table and as JSON."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

PASSED, MEASURED, FAILED, NOT_RUN = "passed", "measured", "FAILED", "NOT RUN"


@dataclass(frozen=True)
class Row:
    check: str
    status: str
    measure: str
    """What `value` is, or else what went wrong."""
    value: float | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Outcome:
    stage: str
    seconds: float
    rows: list[Row]
    log: str

    @property
    def has_passed(self) -> bool:
        return all(row.status in (PASSED, MEASURED) for row in self.rows)

    def __str__(self) -> str:
        return f"{self.stage}: {PASSED if self.has_passed else FAILED} in {self.seconds:.0f} s"


class Report:
    """Its files are written again after every stage, so a run that is cut short leaves what it had found."""

    def __init__(self, folder: Path, machine: str) -> None:
        self._folder, self._machine, self._start = folder, machine, time.monotonic()
        self._outcomes: list[Outcome] = []
        folder.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def failures(self) -> list[str]:
        return [each.stage for each in self._outcomes if not each.has_passed]

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        self._write()

    def markdown(self) -> str:
        """Measurements and failures come last, where the end of a terminal shows them."""
        order = [PASSED, MEASURED, NOT_RUN, FAILED]
        rows = [(each.stage, row) for each in self._outcomes for row in each.rows]
        lines = ["| Stage | Check | Measure | Value | Limit | Result |", "|---|---|---|--:|--:|---|"]
        for stage, row in sorted(rows, key=lambda pair: order.index(pair[1].status)):
            figures = ("" if figure is None else f"{figure:.3g}" for figure in (row.value, row.limit))
            cells = [stage, row.check, row.measure.replace("|", "/"), *figures, row.status]
            lines.append(f"| {' | '.join(cells)} |")
        count, seconds = len(self._outcomes), time.monotonic() - self._start
        summary = (
            f"{self._machine}: {count - len(self.failures)} of {count} stages passed in {seconds:.0f} s."
        )
        return "\n".join([*lines, "", summary])

    def _write(self) -> None:
        stages = {
            each.stage: {"seconds": round(each.seconds, 1), "rows": list(map(asdict, each.rows))}
            for each in self._outcomes
        }
        record = {"machine": self._machine, "failed": self.failures, "stages": stages}
        for name, text in {
            "results.json": json.dumps(record, indent=1, allow_nan=False),
            "results.md": self.markdown(),
            "log.txt": "\n".join(f"==== {each}\n{each.log}" for each in self._outcomes),
        }.items():
            (self._folder / name).write_text(text + "\n", encoding="utf-8")
