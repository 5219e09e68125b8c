"""`hf-qat compare`: several models in one table, from the records of their runs or scored anew."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from hf_qat.commands import Parser, flags_of
from hf_qat.commands.scoring import Opened, Scoring, ScoringFlags, manifest_of, open_models
from hf_qat.errors import QATError, printable
from hf_qat.evaluation.measure import HELD_OUT
from hf_qat.layers.summary import megabytes
from hf_qat.log import say
from hf_qat.recipe.output import RECORD_NAME, recorded_run
from hf_qat.recipe.settings import SourceFlags
from hf_qat.reporting.run import Gate, Run
from hf_qat.reporting.table import (
    Table,
    agreement_text,
    change_text,
    kl_text,
    markdown_table,
    perplexity_text,
)
from hf_qat.targets.base import Export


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


def main(argv: Sequence[str]) -> None:
    parser = Parser(ScoringFlags, prog="hf-qat compare")
    parser.add_argument("models", nargs="+", help="folders, Hub ids or exports; the first is the baseline")
    arguments = parser.parse_args(argv)
    for each in () if arguments.text else fields(ScoringFlags):
        if not hasattr(SourceFlags, each.name) and getattr(arguments, each.name) != each.default:
            raise QATError(f"--{each.name} has nothing to apply to: add --text with a file to score on.")
    flags, names = flags_of(ScoringFlags, arguments), list(dict.fromkeys(arguments.models))
    compared = _scored(flags, names) if flags.text else (_recorded(flags, name) for name in names)
    short = [Path(name).absolute().name for name in names]
    labels = short if len(set(short)) == len(names) else names
    say(*describe_comparison(dict(zip(labels, compared, strict=True))))


def _recorded(flags: ScoringFlags, name: str) -> Compared:
    if run := recorded_run(Path(name, flags.subfolder or "")):
        return Compared.of(run)
    try:
        model, _ = open_models(flags, name)
        return Compared(model.weight_bytes, [], about=_describe_grids(model))
    except QATError as error:
        raise QATError(f"{name} has no {RECORD_NAME} and does not open as a model. {error}") from error


def _describe_grids(model: Opened) -> str:
    """Counts a model's layers by their scheme, in one line."""
    if (manifest := manifest_of(model)) is None:
        return "an export's weights" if isinstance(model, Export) else "float weights"
    counts = Counter(map(str, manifest.schemes.values()))
    return "; ".join(f"{count} layer{'s' * (count > 1)} of {scheme}" for scheme, count in counts.items())


def _scored(flags: ScoringFlags, names: Sequence[str]) -> Iterator[Compared]:
    """Each model has its own tokenizer. Those that read the files alike share the reference's run."""
    opened = [open_models(flags, name) for name in names]
    scorings = [Scoring(flags, *pair, others=[model for model, _ in opened]) for pair in opened]
    reference, scored = None, None
    for scoring in scorings:
        digests = [file.digest for file in scoring.files]
        if reference is None or scoring.reference is None or digests != scored:
            reference = None  # before another is loaded
            reference, scored = scoring.run_reference(), digests
        yield Compared(scoring.model.weight_bytes, scoring.tables(reference))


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
