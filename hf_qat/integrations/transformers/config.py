"""The configs that select our quantizers in `from_pretrained`."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from transformers.quantizers import AutoHfQuantizer, register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_qat.errors import QATError
from hf_qat.grids.activations import DYNAMIC, FP4, STATIC
from hf_qat.grids.integer import IntegerGrid, check_bits, check_group_size
from hf_qat.grids.latent import LARGEST_RANK
from hf_qat.grids.observers import OBSERVERS
from hf_qat.grids.scheme import MIX_SETTINGS, MIXED, NAMED_GRIDS, require_agreement, require_fp4_weights
from hf_qat.layers.plan import TargetDefaults
from hf_qat.serialization.manifest import MANIFEST_KEY, PACKED_METHOD, TRAINABLE_METHOD
from hf_qat.targets.gguf.target import GGUF
from hf_qat.targets.table import TRAINING_TARGETS, defaults_for

TRAIN_MODES = ("full", "lora", "scales")
DEFAULT_LORA_RANK = 32
DEFAULT_OBSERVER = "mse"


class _Config(QuantizationConfigMixin):
    __slots__ = ("_given",)  # `to_dict` saves all of `__dict__`
    _given: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Records which arguments were passed: even a default, like `bits=4`, overrides a saved model's."""
        config = super().__new__(cls)
        config._given = {*list(inspect.signature(cls).parameters)[: len(args)], *kwargs}
        return config

    def get(self, key: str, default: Any = None) -> Any:
        """Transformers reads `config.quantization_config` as a dict, also where a caller has set it."""
        return vars(self).get(key, default)


@register_quantization_config(TRAINABLE_METHOD)
class QATConfig(_Config):
    """Loads a model ready for quantization-aware training.

    A model that hf_qat saved keeps its own value for each field of the grid that is not given.

    Args:
        bits: 2, 3, 4, 5, 6 or 8.
        group_size: Inputs that share a scale; -1 is per channel. "auto" takes the largest of 128, 64 and 32
            that divides every width (64 at most for 2 bits, per channel for 8).
        symmetric: If false, each group also has an integer zero point.
        embedding_bits: Bits for the embeddings and the head. None leaves them in float.
        modules_to_not_convert: Module names or globs to leave in float, each with its subtree, on top of
            the defaults.
        overrides: For a module name or glob, its own `grid`, `bits`, `group_size` or `symmetric`. Bits
            without a grid mean the integer one.
        train_mode: "full" trains the weights. "lora" freezes them, in one byte each, and trains a low-rank
            update inside the quantizer. "scales" freezes the codes. All train norms, biases and scales,
            but for those of the FP4 grids, which are too coarse to learn.
        lora_rank: The rank of that update, up to 256.
        conv_bits: Bits for `Conv1d` and `Conv2d` layers, per output channel. None leaves them in float.
        activations: "int8" quantizes the inputs of the blocks' linear layers with a scale for each token,
            and "int8-static" with one observed scale for each layer. "fp4" gives them the format of the
            weights, for the grids "nvfp4" and "mxfp4".
        observer: How a static range is chosen: "min-max", "moving-average", "percentile" or "mse".
        target: "vllm", "gguf", "mlx", "onnx", "libtorch", "gptq" or several. Loading checks that they can
            hold the model, and they steer "auto" group sizes and the default of `embedding_bits`. Alone, and
            with nothing that shapes the integer grid, "gguf" makes itself the default `grid`.
        grid: "int", which `bits`, `group_size` and `symmetric` shape; one of llama.cpp's types "q4_0",
            "q5_0", "q8_0", "iq4_nl", "iq4_xs" and "q2_k" to "q6_k"; "nvfp4" or "mxfp4". With those, the bits
            of embeddings and convolutions are the integer grid's. "gguf" is "iq4_nl" with "q8_0" embeddings,
            from which the recipe mixes all of llama.cpp's types by their measured cost.
        signed_scales: Whether the scales of symmetric integer layers may be negative, which lowers their
            error. "auto" allows it when targets are named and all of them read such scales.
    """

    def __init__(
        self,
        bits: int = 4,
        group_size: int | str = "auto",
        symmetric: bool = True,
        embedding_bits: int | None = None,
        modules_to_not_convert: Sequence[str] | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        train_mode: str = "full",
        lora_rank: int = DEFAULT_LORA_RANK,
        conv_bits: int | None = None,
        activations: str | None = None,
        observer: str = DEFAULT_OBSERVER,
        target: str | Sequence[str] | None = None,
        grid: str = IntegerGrid.name,
        signed_scales: bool | str = "auto",
    ) -> None:
        _check_choice("grid", grid, [IntegerGrid.name, MIXED, *NAMED_GRIDS])
        if grid in NAMED_GRIDS and "bits" not in self._given:
            bits = NAMED_GRIDS[grid].bits
        shape = {"bits": bits, "group_size": group_size, "symmetric": symmetric}
        _check_options(shape, "")
        if signed_scales != "auto" and not isinstance(signed_scales, bool):
            raise QATError(f"signed_scales={signed_scales!r} cannot work: use 'auto', true or false.")
        if signed_scales is True and not symmetric:
            raise QATError("signed_scales=True adds nothing to the zero points of symmetric=False: drop one.")
        require_agreement(grid, shape | {"signed_scales": signed_scales})
        for name, value in ("embedding_bits", embedding_bits), ("conv_bits", conv_bits):
            if value is not None:
                check_bits(value, name)
        skipped = [] if modules_to_not_convert is None else modules_to_not_convert
        if not isinstance(skipped, list | tuple) or not all(isinstance(name, str) for name in skipped):
            raise QATError(f"modules_to_not_convert={skipped!r} is not a list of names: write ['lm_head'].")
        overrides = {} if overrides is None else overrides
        if not isinstance(overrides, Mapping) or not all(isinstance(o, Mapping) for o in overrides.values()):
            raise QATError(f"overrides={overrides!r} cannot work: write {{'down_proj': {{'bits': 8}}}}.")
        for pattern, options in overrides.items():
            _check_options(options, f"overrides[{pattern!r}].")
        _check_choice("train_mode", train_mode, TRAIN_MODES)
        _check_choice("activations", activations, (None, DYNAMIC, STATIC, FP4))
        if grid != IntegerGrid.name:  # the default may yet give way to a saved model's grid
            require_fp4_weights(grid, activations)
        _check_choice("observer", observer, OBSERVERS)
        if observer != DEFAULT_OBSERVER and activations != STATIC:
            raise QATError("observer has no effect without activations='int8-static': add that, or drop it.")
        targets = list(target) if isinstance(target, list | tuple) else [] if target is None else [target]
        for each in targets:
            _check_choice("target", each, TRAINING_TARGETS)
        if type(lora_rank) is not int or not 0 < lora_rank <= LARGEST_RANK:
            raise QATError(
                f"lora_rank={lora_rank!r} cannot work: use a whole number from 1 to {LARGEST_RANK}."
            )
        if lora_rank != DEFAULT_LORA_RANK and train_mode != "lora":
            raise QATError("lora_rank has no effect without train_mode='lora': add that, or drop it.")

        self.quant_method = TRAINABLE_METHOD
        self.bits = bits
        self.group_size = group_size
        self.symmetric = symmetric
        self.signed_scales = signed_scales
        self.embedding_bits = embedding_bits
        self.modules_to_not_convert = list(skipped)
        self.overrides = {str(pattern): dict(options) for pattern, options in overrides.items()}
        self.train_mode = train_mode
        self.lora_rank = lora_rank
        self.conv_bits = conv_bits
        self.activations = activations
        self.observer = observer
        self.target = list(dict.fromkeys(map(str, targets)))
        self.grid = grid if "grid" in self._given else self._default_grid()

    def _default_grid(self) -> str:
        """The best file for llama.cpp is a mix of its own types, which no other target holds."""
        is_open = all(getattr(self, key) == value for key, value in MIX_SETTINGS.items())
        return MIXED if self.target == [GGUF.name] and is_open and not self.activations else IntegerGrid.name

    def asked(self) -> dict[str, Any]:
        """The fields that were given, or have been changed since."""
        fields, defaults = super().to_dict(), vars(QATConfig()) | {"grid": self._default_grid()}
        return {key: value for key, value in fields.items() if key in self._given or value != defaults[key]}

    def target_defaults(self, model_type: str | None = None) -> TargetDefaults:
        if self.grid == MIXED:  # calibration makes any model's head fit for llama.cpp's own types
            return defaults_for([*self.target, GGUF.name])
        defaults = defaults_for(self.target, model_type)
        # The head is never coarser than the blocks.
        return replace(
            defaults, embedding_bits=defaults.embedding_bits and max(defaults.embedding_bits, self.bits)
        )

    def to_dict(self) -> dict[str, Any]:
        """Fields that readers of format versions 1 and 2 do not know are left out at their defaults."""
        left_out = [("grid", IntegerGrid.name), ("signed_scales", "auto")]
        return {key: value for key, value in super().to_dict().items() if (key, value) not in left_out}

    def replace(self, **changes: Any) -> "QATConfig":
        return QATConfig.from_dict({**super().to_dict(), **changes})

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        fields = {
            key: value for key, value in config_dict.items() if key not in ("quant_method", MANIFEST_KEY)
        }
        fields.setdefault("grid", IntegerGrid.name)  # `to_dict` leaves that one out, whatever the target
        return super().from_dict(fields, return_unused_kwargs, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Refuses `quantization_config=` for a model whose config.json has another quantization config.

        Transformers would discard the user's, and this attribute is all that it reads of it before.
        """
        caller = sys._getframe(1)
        if caller.f_code is AutoHfQuantizer.merge_quantization_configs.__code__:
            _require_same(self, caller.f_locals["quantization_config"])
        return type(self)


@register_quantization_config(PACKED_METHOD)
class PackedConfig(_Config):
    """Loads a finished model: expanded to float, or kept packed."""

    def __init__(self, dequantize: bool = True, **saved_fields: Any) -> None:
        self.quant_method = PACKED_METHOD
        self.dequantize = dequantize


def _require_same(given: QATConfig, stored: Any) -> None:
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    method = stored.get("quant_method")
    if method == TRAINABLE_METHOD:
        earlier = given.from_dict(stored)
        # A checkpoint's own grid outranks a target's default.
        grid = earlier.grid if given.grid == MIXED and "grid" not in given.asked() else given.grid
        if vars(earlier) == vars(given) | {"grid": grid}:
            return
    if method != TRAINABLE_METHOD and MANIFEST_KEY not in stored:
        raise QATError(
            f"The model is an export, or already quantized by another tool ({method}): use the model "
            "it was made from."
        )
    raise QATError(
        "quantization_config= cannot replace that of a model that hf_qat saved: pass config=config "
        "after `config = AutoConfig.from_pretrained(name); config.quantization_config = QATConfig(...)`."
    )


def _check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        *others, last = map(repr, choices)
        raise QATError(f"{name}={value!r} is unknown: use {', '.join(others)} or {last}.")


def _check_options(options: Mapping[str, Any], prefix: str) -> None:
    for key, value in options.items():
        if key == "grid":
            _check_choice(prefix + key, value, [IntegerGrid.name, *NAMED_GRIDS])
        elif key == "bits":
            check_bits(value, prefix + key)
        elif key == "group_size":
            if value != "auto":
                check_group_size(value, prefix + key)
        elif key != "symmetric":
            raise QATError(f"{prefix}{key} is not a setting: use grid, bits, group_size or symmetric.")
        elif not isinstance(value, bool):
            raise QATError(f"{prefix}symmetric={value!r} cannot work: use true or false.")
    require_agreement(options.get("grid", IntegerGrid.name), options, prefix)
