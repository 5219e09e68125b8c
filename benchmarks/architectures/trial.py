"""One architecture: prepare, calibrate, train, save, reload, compare."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
    Trainer,
    TrainingArguments,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from benchmarks.architectures.configs import VOCABULARY, tiny_configs
from benchmarks.architectures.files import add_extras, lost_side_files, regrouped_tensors
from hf_qat import QATConfig, QuantizerPlugin, load_packed
from hf_qat.errors import QATError, first_line
from hf_qat.layers.base import QuantizedLayer, find_layers
from hf_qat.layers.roles import UNSUPPORTED
from hf_qat.layers.states import unquantized
from hf_qat.layers.trainable import trainable_layers

EXACT, REFUSED, FAILED, UNTRIED = "exact", "refused", "failed", "no tiny float model"
WITH_VISION = "+vision"
_MOST_PARAMETERS = 8_000_000
_SEQUENCES = torch.randint(3, VOCABULARY - 16, (16, 16), generator=torch.Generator().manual_seed(0))
_TOLERANCE = 1e-4
"""The error allowed in logits, as a share of the largest. Weights are compared bit for bit."""


@dataclass(frozen=True)
class Result:
    outcome: str
    detail: str = ""
    """The error, or the kinds of matrix that stay in float because they cannot be quantized."""
    needs_import: bool = False
    regrouped: str = ""
    """The kinds of the source's tensors that are saved as several layers, or as part of one."""


def every_name() -> list[str]:
    """The causal model types, and those that take images with a class of their own."""
    causal, seeing = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return [*causal, *(name + WITH_VISION for name, kind in seeing.items() if causal.get(name) != kind)]


def try_architecture(name: str, scratch: Path) -> Result:
    auto = AutoModelForImageTextToText if name.endswith(WITH_VISION) else AutoModelForCausalLM
    try:
        original = _float_model(auto, name.removesuffix(WITH_VISION), scratch / "float")
    except Exception as error:
        return Result(UNTRIED, _describe(error))
    try:
        return _round_trip(auto, original, scratch)
    except QATError as error:
        return Result(REFUSED, str(error))
    except Exception as error:
        return Result(FAILED, _describe(error))


def _float_model(auto: Any, model_type: str, folder: Path) -> PreTrainedModel:
    """A tiny float model of the architecture that loads from its own files and has a gradient."""
    errors: list[Exception] = []
    for config in tiny_configs(model_type):
        try:
            with torch.device("meta"):
                size = auto.from_config(config).num_parameters()
            _require(size <= _MOST_PARAMETERS, f"The smallest config has {size:,} parameters")
            torch.manual_seed(0)
            built = auto.from_config(config, dtype=torch.float32)
            built.train()(
                input_ids=_SEQUENCES[:2], labels=_SEQUENCES[:2].clone(), use_cache=False
            ).loss.backward()
            _require(
                all(p.grad is None or p.grad.isfinite().all() for p in built.parameters()), "NaN gradients"
            )
            built.save_pretrained(folder)
            add_extras(folder)
            model = auto.from_pretrained(folder)
            _require_close(model, _logits(built), "The float model does not reload as it was")
            return model
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else ValueError("No smaller config is valid")


def _round_trip(auto: Any, original: PreTrainedModel, scratch: Path) -> Result:
    model = auto.from_pretrained(scratch / "float", quantization_config=QATConfig())
    layers, expected = trainable_layers(model).values(), _logits(original)
    with unquantized(layers):
        _require_close(model, expected, "Preparing changes the float function")
    rounded = _distance(_logits(model), expected)
    arguments = TrainingArguments(
        str(scratch), max_steps=1, learning_rate=1e-6, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in _SEQUENCES]
    Trainer(model, arguments, train_dataset=data, callbacks=[QuantizerPlugin()]).train()
    trained = _logits(model)
    share = _distance(trained, expected) / rounded
    _require(share <= 1.25, f"Calibration leaves {share:.1f} times the error of round-to-nearest")
    _require(any(gain.any() for layer in layers for gain in layer.gains), "No scale has learned")

    model.save_pretrained(scratch / "out")
    _require(
        not (lost := lost_side_files(scratch / "float", scratch / "out")), f"Side files are lost: {lost}"
    )
    regrouped = regrouped_tensors(scratch / "float", scratch / "out")
    reloaded, packed = (
        auto.from_pretrained(scratch / "out"),
        load_packed(scratch / "out", dtype=torch.float32),
    )
    for loaded in reloaded, packed:  # text does not reach a tower
        _require_same_floats(loaded, model)
    _require_close(reloaded, trained, "The reloaded model differs")
    torch.testing.assert_close(_weights(packed), _weights(model), rtol=0, atol=0)
    _require_close(packed, trained, "The packed model differs")

    saved = json.loads((scratch / "out" / "config.json").read_text(encoding="utf-8"))["quantization_config"]
    reasons = saved["hf_qat"]["left_in_float"]
    listed = {*model.hf_quantizer.manifest.schemes, *reasons}
    for name, parameter in model.named_parameters():
        _require(
            parameter.ndim < 2 or {name, name.rpartition(".")[0]} & listed, f"{name} is not accounted for"
        )
    bare = {
        name.removesuffix(".weight").rpartition(".")[2] for name in reasons if reasons[name] == UNSUPPORTED
    }
    return Result(
        EXACT, ", ".join(sorted(bare)), saved["quant_method"] != "compressed-tensors", ", ".join(regrouped)
    )


@torch.no_grad()
def _logits(model: PreTrainedModel) -> Tensor:
    torch.manual_seed(0)  # some architectures draw numbers even in evaluation
    return model.eval()(input_ids=_SEQUENCES[:4], use_cache=False).logits.float().nan_to_num(torch.nan, 0, 0)


def _distance(actual: Tensor, expected: Tensor) -> float:
    """The error of the median token, since in a mixture of experts a few tokens always change experts."""
    return float((actual - expected).norm(dim=-1).median())


def _weights(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: each.quantized().dequantize() for name, each in find_layers(model, QuantizedLayer).items()}


def _require_same_floats(loaded: PreTrainedModel, model: PreTrainedModel) -> None:
    state, layers = loaded.state_dict(), trainable_layers(model)
    for key, tensor in model.state_dict().items():
        if key in state and key.rpartition(".")[0] not in layers:
            _require(torch.equal(state[key], tensor), f"{key} is reloaded with other values")


def _require_close(model: PreTrainedModel, expected: Tensor, message: str) -> None:
    share = float((_logits(model) - expected).abs().max() / expected.abs().max())
    _require(share <= _TOLERANCE, f"{message}, by {share:.1e}")


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)[:160]}"
