"""`hf-qat inspect`: shows what a saved model holds and, against a float one, its most sensitive layers."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from hf_qat.calibration.mixed_precision import Candidate, allocate
from hf_qat.calibration.sensitivity import Ranking, rank_saved_layers
from hf_qat.commands import Parser, flags_of
from hf_qat.commands.eval import describe_tables
from hf_qat.commands.scoring import Scoring, ScoringFlags, load, open_models
from hf_qat.errors import QATError, printable
from hf_qat.evaluation.scored import counted_positions
from hf_qat.evaluation.scoring import WINDOWS
from hf_qat.grids.grid import PER_CHANNEL
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.base import oriented
from hf_qat.layers.plan import Plan
from hf_qat.layers.summary import describe_plan, megabytes
from hf_qat.log import say
from hf_qat.reporting.table import markdown_table
from hf_qat.serialization.manifest import Manifest, is_for_servers
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export

_READERS = {
    "compressed-tensors": "stock transformers, with the compressed-tensors package",
    "int-quantized": "stock transformers, with the compressed-tensors package",
    "packed": "transformers, after `import hf_qat`",
    "checkpoint": "transformers, after `import hf_qat`; it holds latent weights for further training",
}
_MOST_CHATS = 4 * WINDOWS
"""The ranking takes this many chats of each file, since each costs a backward pass."""
_MORE_BITS = {2: 4, 3: 4, 4: 8, 5: 8, 6: 8}
_SHARE_OF_KL = 0.5
_SHARE_OF_SIZE = 0.1


def main(argv: Sequence[str]) -> None:
    parser = Parser(ScoringFlags, prog="hf-qat inspect")
    parser.add_argument("--top", type=int, default=10, help="How many layers to list: 10.")
    arguments = parser.parse_with_model(argv)
    flags = flags_of(ScoringFlags, arguments)
    if bool(flags.reference) != bool(flags.text):
        raise QATError("--reference and --text go together: give both or neither.")
    if arguments.top < 1:
        raise QATError(f"--top {arguments.top} cannot work: use at least 1.")
    if flags.reference:
        say(*_against_reference(Scoring(flags, *open_models(flags, arguments.model)), arguments.top))
    elif export := flags.open_export(arguments.model):
        say(f"Format: a {export.target.upper()} export", f"Weights: {megabytes(export.weight_bytes)}")
    else:
        say(*map(printable, _describe_model(flags.open(arguments.model))))


def _describe_model(source: Source) -> Iterator[str]:
    manifest, ancestor = source.require_manifest(), source.ancestor
    yield f"Format: {manifest.layout}, version {manifest.version}, float tensors in {manifest.dtype}"
    readers = "vLLM and hf_qat.load_packed" if is_for_servers(source.config()) else _READERS[manifest.layout]
    yield f"Loads in: {readers}"
    yield f"Float model: {ancestor.name if ancestor else 'unknown'}"
    if ancestor and ancestor.revision:
        yield f"Its commit: {ancestor.revision}"
    yield f"Weights: {megabytes(source.weight_bytes())}"
    yield from describe_plan(Plan(manifest.schemes, manifest.tied_to, manifest.left_in_float))
    for user, owner in manifest.tied_to.items():
        yield f"Tied: {user} uses the weight of {owner}"
    for key, value in manifest.settings.get("recipe", {}).items():
        yield f"Recipe: {key} = {value}"


def _against_reference(scoring: Scoring, top: int) -> Iterator[str]:
    model, reference = scoring.model, scoring.reference
    if reference is None or isinstance(model, Export) or (manifest := model.source.manifest) is None:
        yield f"Format: {'an export' if isinstance(model, Export) else 'float'}, with no layer to rank\n"
        yield from describe_tables(scoring, scoring.tables(scoring.run_reference()))
        return
    original, saved = load(reference), load(model)
    sequences, counted = zip(*_sequences(scoring), strict=True)
    ranking = rank_saved_layers(original, saved, sequences, manifest.tied_to, counted)
    yield from (*map(printable, _describe_model(model.source)), "")
    yield from (*describe_tables(scoring, scoring.tables(scoring.run_reference(original), saved)), "")
    modules = {name: original.get_submodule(name) for name in ranking.kl}
    shapes = {name: oriented(module, module.weight).shape for name, module in modules.items()}
    yield from _describe_ranking(ranking, manifest, shapes, model.weight_bytes, top)


def _sequences(scoring: Scoring) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tokens that the layers are ranked on, each with the positions that count."""
    for file in scoring.files:
        chats = [index for index, _ in file.chats()]
        skipped = set(chats) - set(chats[:: -(-len(chats) // _MOST_CHATS) or 1])
        for index in sorted(set(range(len(file.units))) - skipped):
            for each in file.sequences(index):
                yield torch.from_numpy(each.ids).long(), torch.from_numpy(counted_positions(each))


def _describe_ranking(
    ranking: Ranking, manifest: Manifest, shapes: Mapping[str, Sequence[int]], size: int, top: int
) -> Iterator[str]:
    """The most sensitive layers, and the `overrides` that would widen them. `size` is the model's bytes."""
    capped = {name: min(kl, 1e30) for name, kl in ranking.kl.items()}
    total = math.fsum(capped.values()) or 1
    shares = {name: kl / total for name, kl in capped.items()}
    rows = [
        (name, str(manifest.schemes[name].grid.bits), f"{kl:.2e}", f"{shares[name]:.1%}")
        for name, kl in list(ranking.kl.items())[:top]
    ]
    yield f"The {len(rows)} most sensitive of {len(shares)} layers, by the KL that each adds alone:\n"
    yield markdown_table([("Layer", "Bits", "Added KL", "Share"), *rows]) + "\n"

    pairs = _options(ranking, shares, manifest, shapes)
    options = [(old, new) for old, new in pairs if new.kl < old.kl and new.size > old.size]
    if not options:
        yield "No layer that adds KL can take more bits: modules_to_not_convert leaves layers in float."
        return
    # The upgrade that saves the most for each byte is offered whatever its size.
    old, new = max(options, key=lambda pair: (pair[0].kl - pair[1].kl) / (pair[1].size - pair[0].size))
    enough = math.fsum(each.kl for each, _ in options) - _SHARE_OF_KL
    chosen = allocate(options, max(_SHARE_OF_SIZE * size, new.size - old.size), enough)
    upgrades = [pair for pair, each in zip(options, chosen, strict=True) if each is pair[1]]
    # Later overrides win, so ours go after those that the model was made with.
    overrides = dict(manifest.settings.get("overrides") or {})
    for name, scheme in (item for _, new in upgrades for item in new.schemes.items()):
        if scheme != manifest.schemes[name]:
            overrides[name] = {**overrides.pop(name, {}), "bits": scheme.grid.bits}
            overrides[name].pop("grid", None)  # a named grid would contradict the bits
    share, extra = sum(a.kl - b.kl for a, b in upgrades), sum(b.size - a.size for a, b in upgrades)
    yield f"For about {megabytes(extra)} more, this widens the layers behind {share:.0%} of the added KL."
    yield "What is between the quotes also serves in a YAML config, or as QATConfig(overrides=...).\n"
    yield f"--overrides {shlex.quote(json.dumps(overrides))}"


def _options(
    ranking: Ranking, shares: Mapping[str, float], manifest: Manifest, shapes: Mapping[str, Sequence[int]]
) -> Iterator[tuple[Candidate, Candidate]]:
    """Each fused group as it is and with more bits. A widened layer is taken to add no KL."""
    fused = {name: group for group in ranking.groups for name in group}
    for group in dict.fromkeys(tuple(n for n in fused.get(name, [name]) if n in shares) for name in shares):
        old = {name: manifest.schemes[name] for name in group}
        widths = [scheme.grid.bits for scheme in old.values()]
        bits = max(_MORE_BITS.get(min(widths), 0), *widths)
        new = {name: _widened(scheme, bits) for name, scheme in old.items()}
        before, after = sum(shares[n] for n in group), sum(shares[n] for n in group if new[n] == old[n])
        yield Candidate.of(old, shapes, before), Candidate.of(new, shapes, after)


def _widened(scheme: Scheme, bits: int) -> Scheme:
    """A named grid has one width, so more bits take a layer to the integer grid."""
    if scheme.grid.bits == bits:
        return scheme
    return replace(scheme, grid=scheme.grid.by_width().get(bits) or IntegerGrid(bits, PER_CHANNEL))
