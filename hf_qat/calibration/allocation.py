"""Shares out a budget of bytes among layers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Choice(NamedTuple):
    size: int
    harm: float


def allocate(options: Sequence[Mapping[int, Choice]], budget: int) -> list[int]:
    """For each item, the bits that keep the total harm low. The smallest choices must fit the budget.

    From the smallest choices, it takes the upgrade that saves the most harm for each byte, while one fits.
    """
    chosen = [min(choices, key=lambda bits: choices[bits].size) for choices in options]
    room = budget - sum(choices[bits].size for choices, bits in zip(options, chosen, strict=True))
    while True:
        upgrades = [
            ((now.harm - then.harm) / extra, index, bits, extra)
            for index, choices in enumerate(options)
            for now in [choices[chosen[index]]]
            for bits, then in choices.items()
            if 0 < (extra := then.size - now.size) <= room and then.harm < now.harm
        ]
        if not upgrades:
            return chosen
        _, index, bits, extra = max(upgrades)
        chosen[index] = bits
        room -= extra
