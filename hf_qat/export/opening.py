"""Opens an export as a float language model, from its own files alone, so that it can be scored."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from hf_qat.errors import QATError, first_line
from hf_qat.export.gguf.header import is_gguf
from hf_qat.export.gguf.read_model import GGUFModel
from hf_qat.export.gguf.read_tokenizer import read_tokenizer
from hf_qat.export.gguf.unsupported import Unsupported
from hf_qat.export.gptq import read_gptq
from hf_qat.export.model_folder import target_of
from hf_qat.formats.classes import language_model_class, load_config
from hf_qat.formats.folder import config_file, read_json, refuse_lfs_pointer
from hf_qat.formats.soundness import require_readable
from hf_qat.formats.source import Source


@dataclass(frozen=True)
class Export:
    name: str
    target: str
    skeleton: PreTrainedModel
    """The architecture, on the meta device."""
    tokenizer: PreTrainedTokenizerBase
    weight_bytes: int
    read_tensors: Callable[[], dict[str, Tensor]]

    def load(self) -> PreTrainedModel:
        """In fp32, on the CPU."""
        model, report = type(self.skeleton).from_pretrained(
            None,
            config=copy.deepcopy(self.skeleton.config),
            state_dict=self.read_tensors(),
            dtype=torch.float32,
            attn_implementation=self.skeleton.config._attn_implementation,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise QATError(f"{self.name} lacks the tensor {missing[0]}: export the model again.")
        model.generation_config = self.skeleton.generation_config
        return model


class _GPTQFolder(Source):
    manifest = None  # its quantization_config is that of GPTQ's readers


def open_export(
    name: str,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
) -> Export | None:
    """A GGUF file or a GPTQ folder, without reading its weights.

    None for any other model. A `float` export is among those: it opens as every float model does.
    """
    path, subfolder = Path(name), (subfolder or "").strip("/")
    if is_gguf(path):
        return _open_gguf(name, attn_implementation)
    if path.suffix == ".gguf" and not path.is_dir():
        refuse_lfs_pointer(path)
        problem = "is not a GGUF file" if path.exists() else "does not exist"
        raise QATError(f"{name} {problem}: give a file that `hf-qat export --target gguf` wrote.")
    try:
        file = config_file(name, revision=revision, subfolder=subfolder)
    except QATError:  # opening it as a model says why
        return None
    if (read_json(file).get("quantization_config") or {}).get("quant_method") != "gptq":
        return None
    how = (subfolder, None, trust_remote_code, attn_implementation)
    return _open_gptq(_GPTQFolder(name, file.parent.absolute(), not path.is_dir(), *how))


def _open_gguf(name: str, attn_implementation: str | None) -> Export:
    instead = "give a file as `hf-qat export` wrote it, or score this one with llama-perplexity"
    try:
        model = GGUFModel(Path(name), attn_implementation)
        tokenizer = read_tokenizer(model.settings)
    except Unsupported as cause:
        raise QATError(f"{name} cannot be read exactly, because {cause}: {instead}.") from None
    except KeyError as key:
        raise QATError(f"{name} cannot be read exactly, because it lacks {key}: {instead}.") from None
    except (ValueError, IndexError) as error:
        raise QATError(f"{name} is damaged or cut short ({first_line(error)}): {instead}.") from error
    return Export(name, "gguf", model.skeleton, tokenizer, Path(name).stat().st_size, model.tensors)


def _open_gptq(source: Source) -> Export:
    require_readable(files := source.weight_files())
    if not files or target_of(files[0].parent) != "gptq":
        raise QATError(
            f"{source.name} is not a GPTQ model as `hf-qat export` wrote it, and others cannot be read "
            "exactly: give such an export, or the model that it came from."
        )
    config = load_config(source)
    settings = vars(config).pop("quantization_config")
    with torch.device("meta"):
        skeleton = language_model_class(source, config)._from_config(
            config, dtype=torch.float32, attn_implementation=source.attn_implementation
        )
    if source.has(GENERATION_CONFIG_NAME):
        options = source.download_options()
        skeleton.generation_config = GenerationConfig.from_pretrained(source.location, **options)
    read = partial(read_gptq, files[0], settings, skeleton)
    return Export(source.name, "gptq", skeleton, source.tokenizer(), source.weight_bytes(), read)
