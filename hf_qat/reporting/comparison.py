"""One table for runs that follow each other, such as a baseline, INT8 and INT4."""

from collections.abc import Mapping

from hf_qat.errors import QATError, printable
from hf_qat.layers.summary import megabytes
from hf_qat.reporting.run import Run
from hf_qat.reporting.table import change, markdown_table


def comparison_table(runs: Mapping[str, Run]) -> str:
    """Perplexity is set against the first run's, where both were scored alike."""
    if not runs:
        raise QATError("There is nothing to compare: name at least one run.")
    first_name, first = next(iter(runs.items()))
    rows = [("Run", "Weights", "Perplexity", f"Against {first_name}", "KL", "Same top token", "Gates")]
    for name, run in runs.items():
        scores = run.result.scores
        is_alike = (run.scored_on, run.window_length) == (first.scored_on, first.window_length)
        against = change(scores.perplexity, first.result.scores.perplexity) if is_alike else "other text"
        # A baseline's distance from the model that it was tuned from is not damage.
        closeness = (
            ("-", "-") if run.is_baseline else (f"{abs(scores.kl):.4f}", f"{scores.top1_agreement:.1%}")
        )
        missed = ", ".join(gate.name for gate in run.gates if not gate.passed)
        gates = f"missed {missed}" if missed else "met" if run.gates else "-"
        size, perplexity = megabytes(run.result.weight_bytes), f"{scores.perplexity:.2f}"
        rows.append((name, size, perplexity, "-" if run is first else against, *closeness, gates))
    return markdown_table([[printable(cell) for cell in row] for row in rows])
