"""Which schemes a GGUF file holds exactly, and where llama.cpp runs a model otherwise than transformers."""

from collections.abc import Mapping

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from transformers import PreTrainedModel

from hf_qat.errors import QATError
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.log import logger
from hf_qat.targets.base import input_width
from hf_qat.targets.gguf.blocks import BLOCK_SIZE, block_type, require_blocks
from hf_qat.targets.gguf.families import OUTLIERS_BEFORE_HEAD, context_length, family_of
from hf_qat.targets.gguf.tensors import is_stack, layers_by_tensor, left_out, tensor_names

_NVFP4_BLOCK, _ = GGML_QUANT_SIZES[GGMLQuantizationType.NVFP4]


def require_exact_tensors(model: PreTrainedModel, schemes: Mapping[str, Scheme]) -> None:
    """Refuses schemes that do not fall into ggml's blocks, or that differ among stacked experts."""
    for name, scheme in schemes.items():
        if isinstance(scheme.grid, IntegerGrid):  # the others are llama.cpp's own
            require_blocks(name, scheme.grid, input_width(model, name))
    _require_nvfp4_fits(model, [name for name, scheme in schemes.items() if scheme.grid.name == "nvfp4"])
    experts = [key.removesuffix(".weight") for key, name in tensor_names(model).items() if is_stack(name)]
    if in_float := [name for name in experts if name not in schemes]:
        raise QATError(
            f"The GGUF export holds only quantized experts, and {in_float[0]} is in float: take it out of "
            "modules_to_not_convert, and give it grid='q8_0' in overrides."
        )
    for first, *others in layers_by_tensor(model, experts).values():
        if other := next((name for name in others if schemes[name] != schemes[first]), None):
            block, _, projection = first.rsplit(".", 2)
            raise QATError(
                f"GGUF stacks the experts of a block into one tensor, and {first} is {schemes[first]} while "
                f"{other} is {schemes[other]}: name them all in overrides, as '{block}.*.{projection}'."
            )


def _require_nvfp4_fits(model: PreTrainedModel, layers: list[str]) -> None:
    family, tensors = family_of(model), set(tensor_names(model).values())
    for tensor, (name, *_) in layers_by_tensor(model, layers).items():
        if family.ignores_scale_of(tensor, tensors):
            pattern = "mlp" if ".mlp." in name else name.rpartition(".")[2]
            cause = f"llama.cpp does not apply NVFP4's tensor scale to {name} of this {type(model).__name__}"
        elif (width := input_width(model, name)) % _NVFP4_BLOCK:
            pattern = name.rpartition(".")[2]
            cause = f"GGUF's NVFP4 blocks of {_NVFP4_BLOCK} do not divide the {width} inputs of {name}"
        else:
            continue
        if input_width(model, name) % BLOCK_SIZE:
            raise QATError(f"{cause}: name it in modules_to_not_convert.")
        raise QATError(
            f"{cause}: use grid='iq4_nl', which is as small, for the model or for {pattern!r} in overrides."
        )


def warn_of_differences(model: PreTrainedModel, schemes: Mapping[str, Scheme]) -> None:
    config = model.config.get_text_config()
    if parts := left_out(model):
        logger.warning("The GGUF file holds the language model alone, without %s.", " and ".join(parts))
    for bits, held in sorted({(each.grid.bits, block_type(each.grid).bits) for each in schemes.values()}):
        if bits < held:
            logger.warning(
                "GGUF holds %(bits)d-bit integers exactly, but in %(held)d bits each: bits=%(held)d is as "
                "small there, and grid='q%(bits)d_k' is smaller where 256 divides a layer's inputs.",
                {"bits": bits, "held": held},
            )
    if (length := context_length(config, family_of(model))) < config.max_position_embeddings:
        logger.warning(
            "llama.cpp lacks this model's sliding window, so the GGUF's context is %d tokens.", length
        )
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        logger.warning(
            "llama.cpp chooses LongRoPE's factors by the context that it is given, not by the text's length: "
            "run texts of up to %(tokens)d tokens with -c %(tokens)d.",
            {"tokens": rope["original_max_position_embeddings"]},
        )
    head = schemes.get("lm_head")
    if config.model_type in OUTLIERS_BEFORE_HEAD and head and isinstance(head.grid, IntegerGrid):
        logger.warning(
            "llama.cpp would round the outliers before this head, so the file holds it in fp32. For a "
            "smaller file, train with grid='gguf', or give lm_head grid='q8_0' in overrides."
        )
