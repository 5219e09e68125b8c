"""The GGUF target: its defaults, its check, and the metadata and tensors that it writes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, Keys, TensorNameMap
from transformers import GenerationConfig, PreTrainedModel

from hf_qat.errors import QATError, first_line
from hf_qat.grids.integer import IntegerGrid
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.plan import TargetDefaults
from hf_qat.layers.summary import fold_names
from hf_qat.log import logger
from hf_qat.serialization.ancestor import Ancestor
from hf_qat.serialization.atomic import atomic_file, atomic_folder
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.folder import CARD_NAME, refuse_lfs_pointer
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.record import LocalFolder, read_record
from hf_qat.serialization.redaction import Redactor
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export, ExportTarget, Unsupported, input_width
from hf_qat.targets.gguf.blocks import BLOCK_SIZE, BLOCK_TYPES, FILE_TYPES, require_blocks, tensor_type
from hf_qat.targets.gguf.container import LazyTensor, is_gguf, write_file
from hf_qat.targets.gguf.families import Family, context_length, family_of, head_size, model_metadata
from hf_qat.targets.gguf.generation import sampling_metadata, stop_metadata
from hf_qat.targets.gguf.read_model import GGUFModel
from hf_qat.targets.gguf.rope import DIVISORS_NAME, frequency_divisors, interleave_halves
from hf_qat.targets.gguf.tokenizer import read_tokenizer, tokenizer_metadata

_LICENCE = {
    "license": Keys.General.LICENSE,
    "license_name": Keys.General.LICENSE_NAME,
    "license_link": Keys.General.LICENSE_LINK,
}
_FLOAT_HEADS = ("gpt2",)
"""The model types whose heads have inputs with outliers too large for llama.cpp's 8-bit activations."""
_RUN_MACRO = """
{% macro llama_cpp(file, first=none) %}
{% set program = "llama-completion -m " ~ file | word %}
```sh
{% if first %}
{{ first }}
{% endif %}
{% if chats %}
{{ program }} --jinja -cnv --single-turn -n {{ reply_tokens }} -p "{{ parts.question }}"
```

For a conversation, give the same file and `--jinja` to `llama-cli` or `llama-server`.
{% else %}
{{ program }} -n {{ reply_tokens }} -p "Once upon a time"
```

`llama-server` takes the same file.
{% endif %}
{% endmacro %}
"""
_SECTION = """
{% if is_exported %}
llama.cpp reads `model.gguf`, which is among the files:

{{ llama_cpp("model.gguf") }}
{% else %}
llama.cpp reads a GGUF export:

{{ llama_cpp("model.gguf", parts.export("gguf", "model.gguf")) }}
{% endif %}
"""
_SUMMARY = """
{{ file | name | text }} is its export for llama.cpp, with exactly its codes and scales, and its tokenizer.
Do not pass the file through `llama-quantize`, which would round the weights again.
"""
_USAGE = """
In this folder:

{{ llama_cpp(file) }}
"""
_CARD = RuntimeCard(
    "gguf", _RUN_MACRO + _SECTION, "as GGUF", _SUMMARY, _RUN_MACRO + _USAGE, ["gguf"], library_name="gguf"
)


class GGUF(ExportTarget):
    """The single file of llama.cpp and Ollama, which holds the tokenizer and the chat template too."""

    name = "gguf"
    title = "GGUF"
    grids = tuple(dict.fromkeys(each.grid for each in BLOCK_TYPES if each.grid != "nvfp4"))
    card = _CARD
    output_name = "model.gguf"

    def defaults(self, model_type: str | None) -> TargetDefaults:
        # GGUF stores a scale for every block at any number of bits, so a wider group would save nothing.
        return TargetDefaults((BLOCK_SIZE,), None if model_type in _FLOAT_HEADS else 8)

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
            _text_metadata(source, config, length)

    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        if output.exists() and not is_gguf(output):
            raise QATError(f"{output} is there, and is not a GGUF file: give a new name, such as model.gguf.")
        family, config = family_of(model.skeleton), model.skeleton.config
        metadata = model_metadata(config, family)
        metadata |= _text_metadata(model.source, config, context_length(config, family))
        tensors = _tensors(model, family)
        if model.verbatim:
            logger.warning(
                "GGUF has no place for tensors that the model itself does not use, so it lacks %s.",
                fold_names([entry.stored for entry in model.verbatim]),
            )
        kinds = Counter(tensor.kind for tensor in tensors.values() if len(tensor.shape) == 2)
        metadata[Keys.General.FILE_TYPE] = int(FILE_TYPES[kinds.most_common(1)[0][0]])
        metadata[Keys.General.QUANTIZATION_VERSION] = GGML_QUANT_VERSION
        with _draft_of_file(output, card) as draft:
            write_file(draft, family.name, metadata | _origin(model), tensors)

    def open(self, name: str, **options: Any) -> Export | None:
        if not is_gguf(path := Path(name)):
            if path.suffix != ".gguf" or path.is_dir():
                return None
            refuse_lfs_pointer(path)
            problem = "is not a GGUF file" if path.exists() else "does not exist"
            raise QATError(f"{name} {problem}: give a file that `hf-qat export --target gguf` wrote.")
        instead = "give a file as `hf-qat export` wrote it, or score this one with llama-perplexity"
        try:
            model = GGUFModel(path, options.get("attn_implementation"))
            tokenizer = read_tokenizer(model.metadata)
        except Unsupported as cause:
            raise QATError(f"{name} cannot be read exactly, because {cause}: {instead}.") from None
        except KeyError as key:
            raise QATError(f"{name} cannot be read exactly, because it lacks {key}: {instead}.") from None
        except (ValueError, IndexError) as error:
            raise QATError(f"{name} is damaged or cut short ({first_line(error)}): {instead}.") from error
        return Export(name, self.name, model.skeleton, tokenizer, path.stat().st_size, model.tensors)


@contextmanager
def _draft_of_file(output: Path, card: Callable[[str], str]) -> Iterator[Path]:
    """The path to write to. A card is added only in an empty folder, or that of the same earlier export."""
    folder = output.parent
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    is_earlier = read_record(LocalFolder(folder)).keys() - {CARD_NAME} == {output.name}
    if (is_empty or is_earlier) and not output.name.startswith("."):  # hidden files stay in a draft
        with atomic_folder(folder, "--output") as draft:
            (draft / CARD_NAME).write_bytes(card(output.name).encode())
            yield draft / output.name
    else:
        with atomic_file(output, "--output") as draft:
            yield draft


def _origin(model: SavedModel) -> dict[str, Any]:
    """Metadata that names the model, its licence and its base, since the file may travel without a card."""
    ancestor = model.source.ancestor or Ancestor("")
    licence = {_LICENCE[key]: Redactor({}).name(each) for key, each in ancestor.licence.items()}
    metadata: dict[str, Any] = {key: each for key, each in licence.items() if each}
    metadata[Keys.General.NAME] = Path(model.manifest.base_model or model.folder).name
    if ancestor.hub_id:
        metadata[Keys.General.BASE_MODEL_COUNT] = 1
        metadata[Keys.General.BASE_MODEL_NAME.format(id=0)] = ancestor.hub_id
    return metadata


def _text_metadata(source: Source, config: Any, context: int) -> dict[str, Any]:
    """The metadata of the model's tokenizer and generation config. Refuses what llama.cpp lacks."""
    try:
        tokenizer = source.tokenizer()
    except QATError as error:
        raise QATError(f"GGUF holds the tokenizer, and {error}") from error
    try:
        generation = GenerationConfig.from_pretrained(source.location, **source.download_options())
    except OSError:  # there is none, and transformers then takes this one too
        generation = GenerationConfig.from_model_config(config)
    metadata = tokenizer_metadata(tokenizer, config.vocab_size)
    metadata |= stop_metadata(tokenizer.eos_token_id, generation, config.vocab_size)
    metadata.setdefault(Keys.Tokenizer.BOS_ID, metadata[Keys.Tokenizer.EOS_ID])
    return metadata | sampling_metadata(generation, context)


def _tensors(model: SavedModel, family: Family) -> dict[str, LazyTensor]:
    """The file's tensors, under llama.cpp's names."""
    config = model.skeleton.config
    names = TensorNameMap(family.architecture, config.num_hidden_layers)
    tensors, head = {}, model.manifest.tied_to.get("lm_head", "lm_head")
    if (divisors := frequency_divisors(config)) is not None:
        tensors[DIVISORS_NAME] = LazyTensor(GGMLQuantizationType.F32, divisors.shape, lambda: [divisors])
    for entry in model.entries:
        if (name := names.get_name(entry.name, try_suffixes=(".weight", ".bias"))) is None:
            raise Unsupported(f"GGUF has no place for {entry.name}")
        tensor = LazyTensor(tensor_type(entry), entry.shape, partial(model.pieces, entry))
        if entry.scheme and entry.module == head and config.model_type in _FLOAT_HEADS:
            logger.info("The head is written as exact fp32 values, or llama.cpp would round its inputs.")
            tensor = replace(tensor, kind=GGMLQuantizationType.F32)
        elif family.interleaves(entry.module):
            tensor = replace(tensor, adapt=partial(interleave_halves, head_size=head_size(config)))
        elif family.adds_one_to(entry.module):
            tensor = replace(tensor, adapt=lambda weight: weight + 1)
        tensors[name] = tensor
    return tensors
