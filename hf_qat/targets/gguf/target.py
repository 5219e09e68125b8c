"""The GGUF target: its defaults, its check, its card, and the writing and opening of its file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_qat.errors import QATError, first_line
from hf_qat.grids.scheme import Scheme
from hf_qat.layers.plan import TargetDefaults
from hf_qat.serialization.atomic import atomic_file, atomic_folder
from hf_qat.serialization.card import RuntimeCard
from hf_qat.serialization.folder import CARD_NAME, refuse_lfs_pointer
from hf_qat.serialization.reader import SavedModel
from hf_qat.serialization.record import LocalFolder, read_record
from hf_qat.serialization.source import Source
from hf_qat.targets.base import Export, ExportTarget, Unsupported
from hf_qat.targets.gguf.blocks import BLOCK_SIZE, BLOCK_TYPES
from hf_qat.targets.gguf.checks import require_exact_tensors, warn_of_differences
from hf_qat.targets.gguf.container import is_gguf, write_file
from hf_qat.targets.gguf.families import OUTLIERS_BEFORE_HEAD, family_of, model_metadata
from hf_qat.targets.gguf.metadata import file_metadata, text_metadata
from hf_qat.targets.gguf.read_model import GGUFModel
from hf_qat.targets.gguf.tensors import file_tensors, layers_by_tensor
from hf_qat.targets.gguf.tokenizer import read_tokenizer
from hf_qat.targets.model_folder import warn_of_unused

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
{% if model_class == "AutoModelForImageTextToText" %}
It holds the language model alone: the vision part is not in the file.
{% endif %}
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
    grids = tuple(dict.fromkeys(each.grid for each in BLOCK_TYPES))
    card = _CARD
    output_name = "model.gguf"
    holds_experts = fuses_experts = True

    def defaults(self, model_type: str | None) -> TargetDefaults:
        # GGUF stores a scale for every block at any number of bits, so a wider group would save nothing.
        return TargetDefaults((BLOCK_SIZE,), 8, has_float_head=model_type in OUTLIERS_BEFORE_HEAD)

    def check(self, model: PreTrainedModel, schemes: Mapping[str, Scheme], source: Source | None) -> None:
        """With a `source` that has files, its tokenizer is checked too."""
        model_metadata(model.config.get_text_config(), family_of(model))  # for their refusals
        held = {name: schemes[name] for group in layers_by_tensor(model, schemes).values() for name in group}
        super().check(model, held, source)
        require_exact_tensors(model, held)
        warn_of_differences(model, held)
        if source is not None and source.folder is not None:
            text_metadata(model, source, "")

    def write(self, model: SavedModel, output: Path, card: Callable[[str], str]) -> None:
        if output.exists() and not is_gguf(output):
            raise QATError(f"{output} is there, and is not a GGUF file: give a new name, such as model.gguf.")
        skeleton = model.skeleton
        tensors = file_tensors(skeleton, model.entries, model.pieces)
        metadata = file_metadata(
            skeleton, model.source, str(model.manifest.base_model or model.folder), tensors
        )
        warn_of_unused(self, model)
        with _draft_of_file(output, card) as draft:
            write_file(draft, family_of(skeleton).name, metadata, tensors)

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
