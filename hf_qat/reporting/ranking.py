"""The layers that do the most harm, and the `overrides` that would spare them."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from hf_qat.calibration.harm import Harm
from hf_qat.formats.manifest import Manifest
from hf_qat.layers.summary import layer_bytes, megabytes
from hf_qat.reporting.table import markdown_table

_MORE_BITS = {2: 4, 3: 4, 4: 8}
_SHARE_OF_HARM = 0.5
_SHARE_OF_SIZE = 0.1


@dataclass(frozen=True)
class _Upgrade:
    names: list[str]
    bits: int
    share: float
    extra_bytes: int


def describe_harm(
    harm: Harm, manifest: Manifest, shapes: Mapping[str, tuple[int, int]], size: int, top: int
) -> Iterator[str]:
    """`shapes` has each layer's rows and width, and `size` is the bytes of the model's weights."""
    capped = {name: min(value, 1e30) for name, value in harm.by_layer.items()}
    total = math.fsum(capped.values()) or 1
    shares = {name: value / total for name, value in capped.items()}
    rows = [
        (name, str(manifest.schemes[name].bits), f"{value:.2e}", f"{shares[name]:.1%}")
        for name, value in list(harm.by_layer.items())[:top]
    ]
    yield f"The {len(rows)} of {len(shares)} most harmful layers, by the KL that each adds alone:\n"
    yield markdown_table([("Layer", "Bits", "Harm", "Share"), *rows]) + "\n"

    chosen = _choose(_upgrades(harm, shares, manifest, shapes), size)
    if not chosen:
        yield "No layer that does harm can take more bits: modules_to_not_convert leaves layers in float."
        return
    # Later overrides win, so ours go after those that the model was made with.
    overrides = dict(manifest.settings.get("overrides") or {})
    for upgrade in chosen:
        for name in upgrade.names:
            overrides[name] = {**overrides.pop(name, {}), "bits": upgrade.bits}
    share, extra = sum(each.share for each in chosen), sum(each.extra_bytes for each in chosen)
    yield f"For about {megabytes(extra)} more, this widens the layers behind {share:.0%} of the harm."
    yield "What is between the quotes also serves in a YAML config, or as QATConfig(overrides=...).\n"
    yield f"--overrides {shlex.quote(json.dumps(overrides))}"


def _upgrades(
    harm: Harm, shares: Mapping[str, float], manifest: Manifest, shapes: Mapping[str, tuple[int, int]]
) -> Iterator[_Upgrade]:
    fused = {name: group for group in harm.groups for name in group}
    for group in dict.fromkeys(tuple(n for n in fused.get(name, [name]) if n in shares) for name in shares):
        schemes = {name: manifest.schemes[name] for name in group}
        widths = [scheme.bits for scheme in schemes.values()]
        if min(widths) in _MORE_BITS:
            bits = max(_MORE_BITS[min(widths)], *widths)
            extra = sum(
                layer_bytes(*shapes[name], replace(scheme, bits=bits)) - layer_bytes(*shapes[name], scheme)
                for name, scheme in schemes.items()
            )
            share = sum(shares[name] for name, scheme in schemes.items() if scheme.bits < bits)
            yield _Upgrade(list(group), bits, share, extra)


def _choose(upgrades: Iterator[_Upgrade], size: int) -> list[_Upgrade]:
    """The most harm for each byte first, until half of it is covered or the model has grown by a tenth."""
    chosen: list[_Upgrade] = []
    for upgrade in sorted(upgrades, key=lambda each: -each.share / max(1, each.extra_bytes)):
        if not upgrade.share or sum(each.share for each in chosen) >= _SHARE_OF_HARM:
            break
        if not chosen or sum(each.extra_bytes for each in (*chosen, upgrade)) <= _SHARE_OF_SIZE * size:
            chosen.append(upgrade)
    return chosen
