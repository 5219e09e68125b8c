"""`hf-qat inspect`: shows what a saved model holds and, against a float one, its most sensitive layers."""

import argparse
from collections.abc import Iterator, Sequence

import torch

from hf_qat.calibration.sensitivity import rank_saved_layers
from hf_qat.commands import SOURCE_FLAGS, open_sources
from hf_qat.commands.eval import describe_tables
from hf_qat.commands.scoring import Scoring, ScoringParser, open_models
from hf_qat.errors import QATError, printable
from hf_qat.evaluation.scored import counted_positions
from hf_qat.evaluation.scoring import WINDOWS
from hf_qat.layers.base import oriented
from hf_qat.layers.summary import megabytes
from hf_qat.log import say
from hf_qat.reporting.inspection import describe_model
from hf_qat.reporting.ranking import describe_ranking
from hf_qat.targets.table import open_export

_MOST_CHATS = 4 * WINDOWS
"""Of each file, for the ranking: each takes a backward pass."""


def main(argv: Sequence[str]) -> None:
    parser = ScoringParser("inspect")
    parser.add_argument("--top", type=int, default=10, help="how many layers to list (10)")
    arguments = parser.parse_with_model(argv)
    if bool(arguments.reference) != bool(arguments.text):
        raise QATError("--reference and --text go together: give both or neither.")
    if arguments.top < 1:
        raise QATError(f"--top {arguments.top} cannot work: use at least 1.")
    if arguments.reference:
        say(*_against_reference(arguments))
    elif export := open_export(arguments.model, *(getattr(arguments, flag) for flag in SOURCE_FLAGS)):
        say(f"Format: a {export.target.upper()} export", f"Weights: {megabytes(export.weight_bytes)}")
    else:
        say(*map(printable, describe_model(open_sources(arguments)[0])))


def _against_reference(arguments: argparse.Namespace) -> Iterator[str]:
    model, reference = open_models(arguments, arguments.model)
    scoring, manifest = Scoring(arguments, model, reference), model.manifest
    if reference is None or model.source is None or manifest is None:
        yield f"Format: {'float' if model.source else 'an export'}, with no layer to rank\n"
        yield from describe_tables(scoring, scoring.tables(scoring.run_reference()))
        return
    original, saved = reference.load(), model.load()
    rows, counted = zip(*_rows(scoring), strict=True)
    ranking = rank_saved_layers(original, saved, rows, manifest.tied_to, counted)
    yield from (*map(printable, describe_model(model.source)), "")
    yield from (*describe_tables(scoring, scoring.tables(scoring.run_reference(original), saved)), "")
    modules = {name: original.get_submodule(name) for name in ranking.kl}
    shapes = {name: oriented(module, module.weight).shape for name, module in modules.items()}
    yield from describe_ranking(ranking, manifest, shapes, model.weight_bytes, arguments.top)


def _rows(scoring: Scoring) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tokens that the layers are ranked on, each with the positions that count."""
    for file in scoring.files:
        chats = [index for index, _ in file.chats()]
        skipped = set(chats) - set(chats[:: -(-len(chats) // _MOST_CHATS) or 1])
        for index in sorted(set(range(len(file.units))) - skipped):
            for each in file.sequences(index):
                yield torch.from_numpy(each.ids).long(), torch.from_numpy(counted_positions(each))
