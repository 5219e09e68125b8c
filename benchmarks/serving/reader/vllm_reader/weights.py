"""The weights that a loaded vLLM model stands for, decoded by the schemes that vLLM chose for its layers."""

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch import Tensor, nn

_GRID = ("_packed", "_scale", "_zero_point", "_shape")


def float_weights(model: nn.Module) -> dict[str, Tensor]:
    """Under the names that the parameters of a float model have."""
    weights = {}
    for prefix, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if "qweight" in own:
            own["weight"] = _from_gptq(module, *map(own.pop, ("qweight", "scales", "qzeros")))
        for stem in ("weight", "w13_weight", "w2_weight"):
            if f"{stem}_scale" in own:
                parts = [own.pop(stem + suffix, None) for suffix in _GRID]
                if parts[0] is not None and parts[0].dtype == torch.uint8:
                    own[stem] = _from_fp4(parts[0], parts[1], own.pop(f"{stem}_global_scale", None))
                else:
                    own[stem] = _decoded(module, own.get(stem), *parts[:3])
                own.pop("input_scale", None)
        weights |= {f"{prefix}.{name}": each.data for name, each in own.items() if each.numel()}
    return weights


def kernels(model: nn.Module) -> set[str]:
    """What would multiply the quantized layers."""
    chosen = set()
    for module in model.modules():
        if hasattr(module, "scheme"):
            chosen.add(type(module.scheme.kernel).__name__)
        elif hasattr(module, "qweight"):
            chosen.add(type(module.quant_method.kernel).__name__)
        elif hasattr(module, "w2_weight_scale"):
            chosen.add(module.quant_method.experts_cls.__name__)
    return chosen


def _decoded(
    layer: nn.Module, codes: Tensor | None, packed: Tensor | None, scale: Tensor, zeros: Tensor | None
) -> Tensor:
    if packed is not None:
        bits = getattr(layer, "scheme", layer.quant_method).num_bits
        codes = _unpacked(packed.data, bits)
    groups = codes.data.float().unflatten(-1, (scale.shape[-1], -1))
    if zeros is not None:
        groups = groups - _unpacked(zeros.data.mT, bits).mT[..., : scale.shape[-2], :, None]
    return (groups * scale.data.float().unsqueeze(-1)).flatten(-2)


def _from_fp4(packed: Tensor, scale: Tensor, divisors: Tensor | None) -> Tensor:
    """Of the tensor scales of a fused matrix, vLLM keeps one."""
    rows = packed.data.flatten(0, -2)
    levels = unpack_fp4_from_uint8(rows, len(rows), 2 * rows.shape[1]).float().view(*scale.shape, -1)
    if divisors is None:
        steps = 2.0 ** (scale.data.float() - 127)
    else:
        steps = scale.data.float() / divisors.data.reshape(*scale.shape[:-2], 1, -1).amax(-1, keepdim=True)
    return (levels * steps.unsqueeze(-1)).flatten(-2)


def _from_gptq(layer: nn.Module, words: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """vLLM takes only symmetric ones, and ignores their zero points."""
    codes = _unpacked(words.data.T, layer.quant_method.quant_config.weight_bits)
    return _decoded(layer, codes, None, scales.T, None)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    rows = words.flatten(0, -2).contiguous()
    shape = torch.Size((len(rows), rows.shape[1] * 32 // bits))
    return unpack_from_int32(rows, bits, shape).unflatten(0, words.shape[:-1])
