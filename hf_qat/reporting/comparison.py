"""One table for several models, such as a baseline, INT8 and INT4."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from hf_qat.errors import printable
from hf_qat.evaluation.measure import HELD_OUT
from hf_qat.layers.summary import megabytes
from hf_qat.reporting.run import Gate, Run
from hf_qat.reporting.table import (
    Table,
    agreement_text,
    change_text,
    kl_text,
    markdown_table,
    perplexity_text,
)


@dataclass(frozen=True)
class Compared:
    weight_bytes: int
    tables: list[Table]
    """Each has the model's result last, after its reference's if there is one."""
    gates: list[Gate] = field(default_factory=list)
    about: str = ""
    """What is known of a model without scores."""

    @classmethod
    def of(cls, run: Run) -> "Compared":
        # A fine-tune's distance from the model that it was tuned from is not damage.
        shown = slice(0 if run.objective == "finetune" else 1)
        tables = [replace(table, results=[*table.results[shown], table[run.kept]]) for table in run.tables]
        return cls(run.result.weight_bytes, tables, run.gates)


def describe_comparison(models: Mapping[str, Compared]) -> Iterator[str]:
    """Perplexity is set against the first model's, where both were scored on the same tokens."""
    first_name, first = next(iter(models.items()))
    has_several = any(len(each.tables) > 1 for each in models.values())
    rows = [["Run", "Weights", "Perplexity", f"Against {first_name}", "KL", "Same top token", "Gates"]]
    measures: dict[str, list[str]] = {}
    for position in range(max(1, *(len(each.tables) for each in models.values()))):
        for name, model in models.items():
            if position < len(model.tables):
                table = model.tables[position]
                label = f"{name} on {table.scored_on}" if has_several else name
                rows.append([label, megabytes(model.weight_bytes), *_figures(model, table, first)])
                measures.setdefault(f"{table.scored_on} ({table.measure})", []).append(name)
            elif position == 0:
                rows.append([name, megabytes(model.weight_bytes), *"-----"])
    shown = [at for at, (_, *cells) in enumerate(zip(*rows, strict=True)) if set(cells) != {"-"}]
    yield markdown_table([[printable(row[at]) for at in shown] for row in rows]) + "\n"
    for measure, names in measures.items():
        yield printable(f"Scored on {measure}: {', '.join(names)}.")
    for name, model in models.items():
        if not model.tables:
            yield printable(f"{name} has no recorded scores. It holds {model.about}.")
    if any(row[3] in ("other tokens", "unknown") or row[2] == "-" for row in rows):
        yield "--text FILE scores them all anew, each with its own tokenizer and chat template."
    if any("±" in row[2] for row in rows):
        yield "± is one standard error."
    if any(len(table.results) > 1 for model in models.values() for table in model.tables):
        yield "KL and the top token are against each model's reference."


def _figures(model: Compared, table: Table, first: Compared) -> list[str]:
    scores = table.results[-1].scores
    closeness = [kl_text(scores), agreement_text(scores)] if len(table.results) > 1 else ["-", "-"]
    gates = [gate for gate in model.gates if gate.scored_on in (None, table.scored_on)]
    missed = ", ".join(gate.name for gate in gates if not gate.passed)
    against = "-" if model is first or not first.tables else _against(table, first.tables)
    return [
        perplexity_text(scores),
        against,
        *closeness,
        f"missed {missed}" if missed else "met" if gates else "-",
    ]


def _against(table: Table, others: list[Table]) -> str:
    for other in others:
        # Between two records that have no digest, the file's name has to do.
        is_named_alike = (table.scored_on, table.measure) == (other.scored_on, other.measure)
        if table.digest == other.digest and (
            table.digest or (is_named_alike and table.scored_on != HELD_OUT)
        ):
            return change_text(table.results[-1].scores.change_from(other.results[-1].scores))
    return "other tokens" if table.digest and others[0].digest else "unknown"
