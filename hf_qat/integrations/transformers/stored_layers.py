"""Gets a saved model's quantized layers through `from_pretrained`, which knows only float ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.scheme import QuantizedWeight
from hf_qat.layers.base import as_stock
from hf_qat.layers.experts import find_experts, fuse_experts
from hf_qat.serialization.classes import skeleton_of
from hf_qat.serialization.reader import ModelReader
from hf_qat.serialization.source import Source
from hf_qat.serialization.tensors import unpack_layer


class StoredLayers:
    """The quantized layers of a saved model, under the names that they have in the model being loaded.

    Making one gives each layer a buffer for each of its stored tensors, which loading then fills. `take`
    removes them again, so that the caller can make a float, packed or trainable layer of them.
    """

    def __init__(
        self, model: PreTrainedModel, source: Source, is_skipped: Callable[[str], bool] = lambda name: False
    ) -> None:
        self._reader = reader = ModelReader(source, source.require_manifest(), model)
        self.model, self.layout = model, reader.manifest.layout
        self.schemes = {name: scheme for name, scheme in reader.schemes.items() if not is_skipped(name)}
        self.tied_to = {user: owner for user, owner in reader.tied_to.items() if user in self.schemes}
        # Under another head, tensors may rightly be missing or extra.
        if (model.config.architectures or [None])[0] == type(model).__name__:
            try:
                reader.check_float_tensors()
            except QATError:
                if not self._is_reshaped():  # as by `num_labels`, where transformers has the say
                    raise
        self._specs = {name: self._checked(name) for name in self.schemes}
        self.sizes = {name: model.get_submodule(name).weight.numel() for name in self.schemes}
        for name, specs in self._specs.items():
            module = model.get_submodule(name)
            weight = module.get_parameter("weight")
            del module.weight
            model.all_tied_weights_keys.pop(f"{name}.weight", None)
            if "weight" not in specs:
                module.weight = weight.detach()  # on meta, for initialisers that expect a weight
            for leaf, spec in specs.items():
                module.register_buffer(leaf, spec)

    def take(self, name: str) -> dict[str, Tensor]:
        """Removes and returns the loaded tensors of a layer, which is left without a weight."""
        module = self.model.get_submodule(name)
        tensors = {leaf: getattr(module, leaf).detach() for leaf in self._specs[name]}
        for leaf in {*tensors, "weight"}:
            delattr(module, leaf)
        # On a CPU they are views of the mapped file, whose pages would stay resident: those are read again.
        loaded = {leaf: tensor for leaf, tensor in tensors.items() if not tensor.is_cpu}
        return self._reader.layer_tensors(name, loaded=loaded)

    def unpack(self, name: str, tensors: dict[str, Tensor]) -> QuantizedWeight:
        return unpack_layer(tensors, self.schemes[name], self.layout)

    def set_weight(self, name: str, matrix: Tensor, dtype: torch.dtype) -> None:
        module = self.model.get_submodule(name)
        weight = as_stock(module, matrix).to(dtype).contiguous()
        module.weight = nn.Parameter(weight, requires_grad=weight.is_floating_point())

    def owners(self) -> list[str]:
        """The layers that have a weight of their own."""
        return [name for name in self.schemes if name not in self.tied_to]

    def retie(self) -> None:
        """Points tied layers at their owners' float weights."""
        for user, owner in self.tied_to.items():
            self.take(user)
            self.model.get_submodule(user).weight = self.model.get_submodule(owner).weight
            self.model.all_tied_weights_keys[f"{user}.weight"] = f"{owner}.weight"

    def _checked(self, name: str) -> dict[str, Tensor]:
        try:
            return self._reader.check_layer(name)
        except QATError as error:
            if self._is_reshaped():
                raise QATError(
                    f"The config that was given changes the shape of the quantized {name}: load the model as "
                    "it was saved, or change the float model and quantize that."
                ) from error
            raise

    def _is_reshaped(self) -> bool:
        """Whether the caller's config gives other tensors than the saved config does."""
        saved = skeleton_of(self._reader.source.config(), self.model)
        if saved is None or type(saved) is not type(self.model):
            return False
        if not find_experts(self.model):
            fuse_experts(saved)
        return _shapes(saved) != _shapes(self.model)


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}
