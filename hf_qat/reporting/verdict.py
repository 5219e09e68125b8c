"""What a run achieved, in the words that the console, the report and the card all use."""

import math
from collections.abc import Sequence

from hf_qat.reporting.run import Run
from hf_qat.reporting.table import (
    FLOAT,
    SHIPPED,
    TRAINED,
    TWIN,
    Result,
    Table,
    change_text,
    perplexity_text,
    size_change_text,
)

_NAMES = {FLOAT: "the float model", SHIPPED: "the model as shipped", TWIN: "the same fine-tune in float"}


def verdict(run: Run, table: Table) -> str:
    """A few sentences about one scored file. They hold no name or text of the user's."""
    kept, start = table[run.kept], table.start
    sentences = [against(kept, start, table.measure, name_of(run, start))]
    if run.kept == TRAINED and (twin := table.find(TWIN)):
        sentences.append(_cost_of_grid(kept, twin))
    return " ".join(filter(None, [run.shortfall, *sentences]))


def name_of(run: Run, result: Result) -> str:
    """What a sentence calls the model behind a result."""
    if run.is_baseline and result.stage == FLOAT:
        return "the model before fine-tuning"
    return _NAMES.get(result.stage, f"the {result.stage}")


def legend(run: Run) -> str:
    """What the columns of the run's tables mean."""
    return columns_legend(name_of(run, run.tables[0].reference), run.objective == "finetune", run.tables)


def columns_legend(reference: str, is_fine_tune: bool, tables: Sequence[Table]) -> str:
    text = f"Change (in perplexity), KL (in nats per token) and the top token are against {reference}."
    if is_fine_tune:
        text += " For a fine-tune, KL is how far it has moved, not damage."
    if any(table.reference.scores.perplexity_error is not None for table in tables):
        text += " ± is one standard error."
    return text


def against(result: Result, other: Result, measure: str, name: str) -> str:
    """One sentence that sets a model against another, which is called `name`."""
    ours, theirs = (perplexity_text(each.scores, with_error=False) for each in (result, other))
    change = result.scores.change_from(other.scores)
    if not math.isfinite(result.scores.perplexity):
        ours = "not finite"
    outcome = ""
    if math.isfinite(change.share):
        word = "no clear change" if change.is_within_error else "better" if change.share < 0 else "worse"
        outcome = f": {word} ({change_text(change)}{', error unknown' * (change.error is None)})"
    size = f", with weights {text}" if (text := size_change_text(result, other)) else ""
    return f"Perplexity on {measure} is {ours}, against {theirs} for {name}{outcome}{size}."


def _cost_of_grid(kept: Result, twin: Result) -> str:
    change = kept.scores.change_from(twin.scores)
    opening = f"The same fine-tune in float reaches {perplexity_text(twin.scores, with_error=False)}"
    if not math.isfinite(change.share):
        return "The cost of the grid is unknown, because a perplexity is not finite."
    if change.is_within_error:
        return f"{opening}, so the grid has no clear cost ({change_text(change)})."
    if change.share > 0:
        return f"{opening}, so the grid costs {change_text(change).removeprefix('+')} in perplexity."
    return f"{opening}, so the grid costs nothing ({change_text(change)})."
