"""The rows of the table, and the two sides that each of them runs on.

A row is a short script in a file `rows_*.py`. It takes a `Side`, and returns what a user would observe.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import Trainer

from hf_qat import QATConfig, QuantizerPlugin
from hf_qat.integrations.transformers.config import TRAIN_MODES
from tests import tiny

ROWS = {}
WIDTH, MLP_WIDTH = 32, 48
SMALL = {"num_hidden_layers": 1, "hidden_size": WIDTH, "intermediate_size": MLP_WIDTH}
"""Loading takes time for each layer, and calibration for each input channel."""
TWO_BLOCKS = {**SMALL, "num_hidden_layers": 2}
FULL_WIDTH = {"num_hidden_layers": 1}
"""For rows where one rounded weight counts for too much in a narrow model, as when it reroutes a token."""


@dataclass(frozen=True)
class Row:
    script: Callable
    modes: tuple[str, ...]
    refused: Mapping[str, str]
    tolerance: float


def row(*, modes=TRAIN_MODES, refused=None, tolerance=0.05, cases=None):
    """Adds a script to the table.

    Args:
        modes: The train modes to run it in.
        refused: A pattern for the `QATError` that ours must raise, or a dict of them by train mode.
        tolerance: How far floats and float tensors may be from the twin's, as a share of their size.
        cases: Names and values. Each makes a row, and the script takes the value as its second argument.
    """
    patterns = dict.fromkeys(modes, refused) if isinstance(refused, str) else refused or {}

    def add(script):
        name = f"{script.__module__.rpartition('rows_')[2]}.{script.__name__}"
        scripts = {name: script}
        if cases is not None:
            scripts = {
                f"{name}.{key}": lambda side, case=case: script(side, case) for key, case in cases.items()
            }
        for key, each in scripts.items():
            assert key not in ROWS, f"two rows are named {key}"
            ROWS[key] = Row(each, tuple(modes), patterns, tolerance)
        return script

    return add


@dataclass(frozen=True)
class Side:
    """The float twin, whose `mode` is None, or our model in a train mode. Eight bits keep the two close."""

    mode: str | None
    folder: Path
    source: Callable[..., str]
    shared: Callable[..., Path]
    """`shared(write, *arguments)` is a folder that `write(folder, *arguments)` fills once for all rows."""

    def options(self, **settings):
        """What our side adds to `from_pretrained`."""
        if self.mode is None:
            return {}
        return {"quantization_config": QATConfig(**{"bits": 8, "train_mode": self.mode, **settings})}

    def load(self, architecture="llama", auto_class=None, settings=None, size=SMALL, **options):
        """`settings` go to our `QATConfig`, `size` to the architecture, `options` to `from_pretrained`."""
        auto_class = auto_class or tiny.auto_class(architecture)
        return auto_class.from_pretrained(
            self.source(architecture, torch.float32, **size), **self.options(**settings or {}), **options
        )

    def callbacks(self):
        """What our side adds to a trainer."""
        return [] if self.mode is None else [QuantizerPlugin(calibration_tokens=256, reconstruction_passes=0)]

    def arguments(self, **changes):
        return tiny.arguments(self.folder, **{"max_steps": 2, "learning_rate": 1e-5, **changes})

    def trainer(self, model, arguments=None, kind=Trainer, **options):
        """`arguments` change the `TrainingArguments`, and `options` go to the trainer."""
        options = {"train_dataset": tiny.dataset(), **options}
        callbacks = [*self.callbacks(), *options.pop("callbacks", ())]
        return kind(model, args=self.arguments(**arguments or {}), callbacks=callbacks, **options)


def assert_alike(ours, twin, tolerance, where="the result"):
    """Floats must be close, and all else equal."""
    if isinstance(twin, Mapping):
        assert ours.keys() == twin.keys(), where
        for key in twin:
            assert_alike(ours[key], twin[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(twin, list | tuple):
        assert len(ours) == len(twin), f"{where}: {ours} against {twin}"
        for index, pair in enumerate(zip(ours, twin, strict=True)):
            assert_alike(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(twin, torch.Tensor):
        assert (ours.shape, ours.dtype) == (twin.shape, twin.dtype), where
        error, size = (float(each.detach().norm()) for each in (ours.double() - twin.double(), twin.double()))
        assert error <= tolerance * size * twin.is_floating_point(), f"{where} is off by {error} in {size}"
    elif isinstance(twin, float):
        assert abs(ours - twin) <= tolerance * abs(twin), f"{where}: {ours} against {twin}"
    else:
        assert ours == twin, f"{where}: {ours!r} against {twin!r}"
