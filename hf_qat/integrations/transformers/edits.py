"""Keeps the manifest correct when a script adds, removes, resizes or replaces modules of a QAT model."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.integrations.peft.lora import is_from_peft
from hf_qat.layers.base import STOCK_TYPES, find_layers
from hf_qat.layers.trainable import TrainableLayer
from hf_qat.layers.unquantized_parameters import use_as_saved
from hf_qat.layers.weights import EDIT_IN_FLOAT

_NAME = "name_in_manifest"


def allow_edits(model: PreTrainedModel) -> None:
    """Records each module's name, and replaces the methods that would fail on a model just prepared."""
    _note_names(model)
    model.resize_token_embeddings = partial(_resize_token_embeddings, model)
    model.init_weights = partial(_init_weights, model)
    # Transformers refuses these for any quantized model. Our layers keep their state exact under a cast.
    model.half, model.float = partial(nn.Module.half, model), partial(nn.Module.float, model)


def adopt_new_modules(model: PreTrainedModel) -> None:
    """Makes modules added since loading compute in the saved dtype. Refuses a replaced quantized layer."""
    if _NAME not in vars(model):
        return
    quantizer, parents = model.hf_quantizer, [("", model)]
    for prefix, parent in parents:
        for leaf, module in parent.named_children():
            if is_from_peft(module):
                continue
            name = prefix + leaf
            parents.append((f"{name}.", module))
            if _NAME in vars(module) or isinstance(module, TrainableLayer):
                continue
            if name in quantizer.manifest.schemes and isinstance(module, STOCK_TYPES):
                raise QATError(
                    f"{name} was replaced after loading, and is no longer quantized: name it in "
                    f"modules_to_not_convert, or {EDIT_IN_FLOAT}"
                )
            use_as_saved(model, name, module, quantizer.saved_dtype)
            vars(module)[_NAME] = None


def follow_edits(model: PreTrainedModel) -> None:
    """Updates the manifest to the model's present modules. PEFT's wrappers must have been taken out."""
    if _NAME not in vars(model):
        return
    adopt_new_modules(model)
    manifest, layers = model.hf_quantizer.manifest, find_layers(model, TrainableLayer)
    left_in_float, new_names = {}, {}
    for name, module in model.named_modules():
        earlier = vars(module).get(_NAME)
        new_names[earlier] = name
        for suffix in ("", *(f".{leaf}" for leaf in module._parameters)):
            key = f"{name if earlier is None else earlier}{suffix}".lstrip(".")
            if key in manifest.left_in_float:
                left_in_float[f"{name}{suffix}".lstrip(".")] = manifest.left_in_float[key]
        if isinstance(module, STOCK_TYPES) and earlier is None and name not in layers:
            left_in_float.setdefault(name, "added after loading")
    ties = ((new_names.get(user), new_names.get(owner)) for user, owner in manifest.tied_to.items())
    model.hf_quantizer.manifest = replace(
        manifest,
        schemes={name: layer.scheme for name, layer in layers.items()},
        tied_to={user: owner for user, owner in ties if user in layers and owner in layers},
        left_in_float=left_in_float,
    )
    _note_names(model)


def _note_names(model: nn.Module) -> None:
    for name, module in model.named_modules():
        vars(module)[_NAME] = name


def _init_weights(model: PreTrainedModel) -> None:
    """The stock method would look for the parameters of quantized layers that tie themselves."""
    model.initialize_weights()
    model.tie_weights()


def _resize_token_embeddings(model: PreTrainedModel, *args: Any, **kwargs: Any) -> nn.Module:
    """New rows have everything to learn, so tables that the train mode has frozen train from now on."""
    before = len(model.get_input_embeddings().weight)
    embedding = type(model).resize_token_embeddings(model, *args, **kwargs)
    adopt_new_modules(model)
    is_frozen = model.hf_quantizer.quantization_config.train_mode != "full"
    if is_frozen and len(embedding.weight) > before and not any(map(is_from_peft, model.modules())):
        for table in filter(None, (embedding, model.get_output_embeddings())):
            table.requires_grad_(True)
    return embedding
