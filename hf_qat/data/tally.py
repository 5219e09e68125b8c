"""What was found out, dropped or cut while data was read, so that none of it is silent."""

import shlex
from dataclasses import dataclass, field
from itertools import groupby

from hf_qat.log import logger

EMPTY = "dropped for having no text"
METADATA = "as ids or metadata"
REPEATED = "for repeating what is used"
_HARMLESS = (METADATA, REPEATED)
_MOST_NAMES = 40


@dataclass
class Tally:
    """The notes of one pass over the data. It is cached as JSON with the sequences."""

    sources: dict[str, list[str]] = field(default_factory=dict)
    """For each file or data set, how it was read."""
    counts: dict[str, int] = field(default_factory=dict)
    """For each event, such as being cut, the number of documents that it happened to."""
    first_places: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each reason to leave out a column or a field, their names, each with its first place."""
    remarks: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """What --ignore_columns names."""

    def found(self, source: str, fact: str) -> None:
        if fact not in (facts := self.sources.setdefault(source, [])):
            facts.append(fact)

    def count(self, event: str, place: str) -> None:
        self.counts[event] = self.counts.get(event, 0) + 1
        self.first_places.setdefault(event, place)

    def leave_out(self, name: str, reason: str, place: str) -> None:
        """Notes a column or field that is not used. The `reason` is printed after the words "Left out"."""
        names = self.left_out.setdefault(reason, {})
        label = repr(name[:60])
        names.setdefault(label if label in names or len(names) < _MOST_NAMES else "and more", place)

    def flag_to_ignore(self, *names: str) -> str:
        """The --ignore_columns to suggest. It includes the names that the user has already given."""
        shown = (*self.ignored, *(name[:60] for name in names))
        return shlex.join(["--ignore_columns", *filter(str.isprintable, shown)])

    def events(self) -> list[str]:
        return self.losses() + self.harmless()

    def losses(self) -> list[str]:
        counted = [f"{n:,} {event}, such as {self.first_places[event]}" for event, n in self.counts.items()]
        return counted + self._named(is_harmless=False) + self.remarks

    def harmless(self) -> list[str]:
        """A line for each kind of column that is left out and holds nothing to learn."""
        return self._named(is_harmless=True)

    def log(self, form: str = "%s.") -> None:
        for event in self.losses():
            logger.warning(form, event)
        for event in self.harmless():
            logger.info(form, event)

    def _named(self, is_harmless: bool) -> list[str]:
        reasons = (reason for reason in self.left_out if (reason in _HARMLESS) == is_harmless)
        return [f"Left out {reason}: {_by_place(self.left_out[reason])}" for reason in reasons]


def _by_place(places: dict[str, str]) -> str:
    groups = groupby(places, places.__getitem__)
    return "; ".join(f"{', '.join(names)}, as in {place}" for place, names in groups)
