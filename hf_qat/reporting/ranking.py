"""Prints a saved model's most sensitive layers, and the `overrides` that would give them more bits."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hf_qat.calibration.mixed_precision import Candidate, allocate
from hf_qat.calibration.sensitivity import Ranking
from hf_qat.layers.summary import megabytes
from hf_qat.reporting.table import markdown_table
from hf_qat.serialization.manifest import Manifest

_MORE_BITS = {2: 4, 3: 4, 4: 8}
_SHARE_OF_KL = 0.5
_SHARE_OF_SIZE = 0.1


def describe_ranking(
    ranking: Ranking, manifest: Manifest, shapes: Mapping[str, Sequence[int]], size: int, top: int
) -> Iterator[str]:
    """`shapes` has each layer's rows and width, and `size` is the bytes of the model's weights."""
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
        overrides[name] = {**overrides.pop(name, {}), "bits": scheme.grid.bits}
    share, extra = sum(a.kl - b.kl for a, b in upgrades), sum(b.size - a.size for a, b in upgrades)
    yield f"For about {megabytes(extra)} more, this widens the layers behind {share:.0%} of the added KL."
    yield "What is between the quotes also serves in a YAML config, or as QATConfig(overrides=...).\n"
    yield f"--overrides {shlex.quote(json.dumps(overrides))}"


def _options(
    ranking: Ranking, shares: Mapping[str, float], manifest: Manifest, shapes: Mapping[str, Sequence[int]]
) -> Iterator[tuple[Candidate, Candidate]]:
    """Each fused group as it is and, if it can be, with more bits. A widened layer is taken to add no KL."""
    fused = {name: group for group in ranking.groups for name in group}
    for group in dict.fromkeys(tuple(n for n in fused.get(name, [name]) if n in shares) for name in shares):
        old = {name: manifest.schemes[name] for name in group}
        widths = [scheme.grid.bits for scheme in old.values()]
        bits = max(_MORE_BITS.get(min(widths), 0), *widths)
        if all(bits in scheme.grid.by_width() for scheme in old.values()):
            new = {name: replace(scheme, grid=scheme.grid.by_width()[bits]) for name, scheme in old.items()}
            before, after = sum(shares[n] for n in group), sum(shares[n] for n in group if new[n] == old[n])
            yield Candidate.of(old, shapes, before), Candidate.of(new, shapes, after)
