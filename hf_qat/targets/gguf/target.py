"""The GGUF target: its defaults and its check, over the writer and the reader beside it."""

from collections.abc import Callable, Mapping
from pathlib import Path

from transformers import PreTrainedModel

from hf_qat.errors import QATError, first_line
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.plan import TargetDefaults
from hf_qat.log import logger
from hf_qat.serialization.folder import refuse_lfs_pointer
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export, ExportTarget, Location, Unsupported, input_width
from hf_qat.targets.gguf.blocks import BLOCK_SIZE, BLOCK_TYPES, require_blocks
from hf_qat.targets.gguf.card import CARD
from hf_qat.targets.gguf.container import is_gguf
from hf_qat.targets.gguf.families import context_length, family_of, model_metadata, needs_float_head
from hf_qat.targets.gguf.read_model import GGUFModel
from hf_qat.targets.gguf.read_tokenizer import read_tokenizer
from hf_qat.targets.gguf.write_model import text_metadata, write_gguf


class GGUF(ExportTarget):
    """The single file of llama.cpp and Ollama, which holds the tokenizer and the chat template too."""

    name = "gguf"
    title = "GGUF"
    grids = tuple(dict.fromkeys(each.grid for each in BLOCK_TYPES))
    card = CARD
    output_name = "model.gguf"

    def defaults(self, model_type: str | None) -> TargetDefaults:
        # GGUF stores a scale for every block at any number of bits, so a wider group would save nothing.
        return TargetDefaults((BLOCK_SIZE,), None if needs_float_head(model_type) else 8)

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        """With a `source` that has files, its tokenizer is checked too."""
        super().check(model, schemes, source)
        family, config = family_of(model), model.config
        for name, scheme in schemes.items():
            if isinstance(scheme.grid, IntegerGrid):  # the others are llama.cpp's own
                require_blocks(name, scheme.grid, input_width(model, name))
        model_metadata(config, family)  # for its refusals
        if any(isinstance(each.grid, IntegerGrid) and each.grid.bits < 4 for each in schemes.values()):
            logger.warning(
                "GGUF holds 2- and 3-bit codes exactly, but in 4 bits each: bits=4 is as small there."
            )
        if (length := context_length(config, family)) < config.max_position_embeddings:
            logger.warning(
                "llama.cpp lacks this model's sliding window, so the GGUF's context is %d tokens.", length
            )
        if source is not None and source.folder is not None:
            text_metadata(model, source)

    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        write_gguf(model, output, card)

    def open(self, location: Location) -> Export | None:
        name, path = location.name, Path(location.name)
        if not is_gguf(path):
            if path.suffix != ".gguf" or path.is_dir():
                return None
            refuse_lfs_pointer(path)
            problem = "is not a GGUF file" if path.exists() else "does not exist"
            raise QATError(f"{name} {problem}: give a file that `hf-qat export --target gguf` wrote.")
        instead = "give a file as `hf-qat export` wrote it, or score this one with llama-perplexity"
        try:
            model = GGUFModel(path, location.attn_implementation)
            tokenizer = read_tokenizer(model.metadata)
        except Unsupported as cause:
            raise QATError(f"{name} cannot be read exactly, because {cause}: {instead}.") from None
        except KeyError as key:
            raise QATError(f"{name} cannot be read exactly, because it lacks {key}: {instead}.") from None
        except (ValueError, IndexError) as error:
            raise QATError(f"{name} is damaged or cut short ({first_line(error)}): {instead}.") from error
        return Export(name, self.name, model.skeleton, tokenizer, path.stat().st_size, model.tensors)
