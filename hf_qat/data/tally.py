"""What was found out, dropped or cut while data was read, so that none of it is silent."""

from dataclasses import dataclass, field

EMPTY = "dropped for having no text"


@dataclass
class Tally:
    """It holds only what JSON can, because it is cached with the rows."""

    sources: dict[str, list[str]] = field(default_factory=dict)
    """For each file or data set, how it was read."""
    counts: dict[str, int] = field(default_factory=dict)
    """For each thing that can befall a document, how many it befell."""
    first_places: dict[str, str] = field(default_factory=dict)

    def found(self, source: str, fact: str) -> None:
        self.sources.setdefault(source, []).append(fact)

    def count(self, event: str, place: str) -> None:
        self.counts[event] = self.counts.get(event, 0) + 1
        self.first_places.setdefault(event, place)

    def events(self) -> list[str]:
        return [f"{n:,} {event}, such as {self.first_places[event]}" for event, n in self.counts.items()]
