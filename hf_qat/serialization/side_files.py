"""The files that travel with a model's weights: its tokenizer, processor, own code and licence.

They are known by name. A model's folder may also hold its owner's data, which must not reach a saved model.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_qat.serialization.folder import json_bytes, read_json, refuse_lfs_pointer
from hf_qat.serialization.redaction import without_paths

TOKENIZER, PROCESSOR = "tokenizer", "processor"
TOKENIZER_NAME = "tokenizer.json"
_TOKENIZER_CONFIG, _TOKEN_MAP = "tokenizer_config.json", "special_tokens_map.json"
_DEFINING = {
    TOKENIZER: (TOKENIZER_NAME, _TOKENIZER_CONFIG),
    PROCESSOR: ("processor_config.json", "preprocessor_config.json"),
}
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
_TEMPLATES = (_TEMPLATE, "chat_template.json", _NAMED_TEMPLATES)
_TOKENIZER_SETTINGS = (*_DEFINING[TOKENIZER], _TOKEN_MAP, "added_tokens.json", *_TEMPLATES)
_VOCABULARIES = (
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v[0-9]", "tekken.json"),
    *("spiece.model", "spm.model", "spm_char.model", "sentencepiece*.model", "*.spm", "*.tiktoken"),
    *("tiktoken.model", "bpe.codes", "dict.txt", "normalizer.json", "emoji.json", "byte_maps.json"),
    *("vocab-src.json", "vocab-tgt.json", "word_shape.json", "word_pronunciation.json"),
    *("entity_vocab.json", "target_vocab.json", "prophetnet.tokenizer"),
)
_PROCESSOR_SETTINGS = (*_DEFINING[PROCESSOR], "video_preprocessor_config.json", "audio_tokenizer_config.json")
SETTINGS = (*_TOKENIZER_SETTINGS, *_PROCESSOR_SETTINGS)
"""The files that any tokenizer or processor in their folder would read."""
_LICENCES = (
    *("LICEN[SC]E", "[Ll]icen[sc]e", "LICEN[SC]E[-_]MODEL", "LICEN[SC]E[-_]CODE", "MODEL_LICEN[SC]E"),
    *("LICEN[SC]E-APACHE", "LICEN[SC]E-MIT", "NOTICE", "Notice", "COPYING", "USE_POLICY"),
)
_TOKENIZER_FILES = (*_TOKENIZER_SETTINGS, *_VOCABULARIES)
_KINDS = {
    TOKENIZER: _TOKENIZER_FILES,
    PROCESSOR: (
        *(*_PROCESSOR_SETTINGS, "speaker_embeddings_path.json", "speaker_embeddings/*.npy"),
        *(f"{part}_tokenizer/{name}" for part in ("qformer", "decoder") for name in _TOKENIZER_FILES),
    ),
    "licence": tuple(name + ending for name in _LICENCES for ending in ("", ".md", ".txt", ".pdf")),
    "sentence-transformers": (
        *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
        *(f"[0-9]_{module}/config.json" for module in ("Pooling", "Dense", "Normalize", "LayerNorm")),
        *("[0-9]_Dense/*model.*", "[0-9]_LayerNorm/*model.*"),
    ),
    "generation": ("custom_generate/*.py", "custom_generate/requirements.txt"),
}
_FILE_TABLE = re.compile(r"vocab_files_names[^=\n]*=\s*\{([^}]*)\}", re.IGNORECASE)
PATTERNS = (*(pattern for patterns in _KINDS.values() for pattern in patterns), "*.py")
"""The files to download. Of the code, only that which a config names travels."""


def kind_of(name: str) -> str | None:
    """The kind of a side file, such as "tokenizer", by its path in the folder. None for others and code."""
    return next((kind for kind, patterns in _KINDS.items() if _matches(name, patterns)), None)


def is_side_file(name: str) -> bool:
    return kind_of(name) is not None


def is_vocabulary(name: str) -> bool:
    return _matches(name, _VOCABULARIES)


def vocabularies_named_in(code: Iterable[Path]) -> set[str]:
    """The vocabulary files that a tokenizer's own code names, which may be called anything."""
    tables = (table for file in code for table in _FILE_TABLE.findall(file.read_text("utf-8", "replace")))
    return {name for table in tables for name in re.findall(r":\s*[\"']([\w.-]+\.\w+)[\"']", table)}


def kinds_defined_by(is_present: Callable[[str], bool]) -> set[str]:
    """Which of tokenizer and processor have a main file present. The files of each work only as a set."""
    return {kind for kind, names in _DEFINING.items() if any(map(is_present, names))}


def side_file_names(folder: Path) -> list[str]:
    listings = {str(PurePosixPath(pattern).with_name("*")) for pattern in PATTERNS}
    found = (file for listing in listings for file in folder.glob(listing) if file.is_file())
    return sorted(set(filter(is_side_file, (file.relative_to(folder).as_posix() for file in found))))


def names_of_kinds(folder: Path, kinds: Collection[str]) -> list[str]:
    """The files of a saved tokenizer or processor. With a tokenizer.json, other vocabularies are not read."""
    is_whole = (folder / TOKENIZER_NAME).is_file()
    names = (name for name in side_file_names(folder) if kind_of(name) in kinds)
    return [name for name in names if not (is_whole and is_vocabulary(name))]


def read_side_files(folder: Path, root: Path) -> dict[str, bytes]:
    """The contents of a model's side files, by name. One in a subfolder takes missing kinds from `root`."""
    files = {name: folder / name for name in side_file_names(folder)}
    own_kinds = set(map(kind_of, files))
    files |= {name: root / name for name in side_file_names(root) if kind_of(name) not in own_kinds}
    for file in files.values():
        refuse_lfs_pointer(file)
    configs = {name: read_json(files[name]) for name in files if name.endswith(("config.json", _TOKEN_MAP))}
    for config in (read_json(folder / CONFIG_NAME), *configs.values()):
        files |= {file.name: file for file in _code_files(config, folder, root)}
    code = [file for name, file in files.items() if name.endswith(".py")]
    files |= {name: folder / name for name in vocabularies_named_in(code) if (folder / name).is_file()}
    cleaned = _with_token_map_merged({name: without_paths(config) for name, config in configs.items()})
    return {
        **{name: file.read_bytes() for name, file in files.items()},
        **{name: json_bytes(config) for name, config in cleaned.items() if config != configs.get(name)},
    }


def with_chat_templates(files: Mapping[str, bytes], templates: Mapping[str, str]) -> dict[str, bytes]:
    """The side files with these chat templates, by name, in the place of all that they had."""
    kept = {name: file for name, file in files.items() if not _matches(name, _TEMPLATES)}
    for name in kept.keys() & {_TOKENIZER_CONFIG, *_DEFINING[PROCESSOR]}:
        if "chat_template" in (config := json.loads(kept[name])):
            del config["chat_template"]
            kept[name] = json_bytes(config)
    for name, template in templates.items():
        kept[_TEMPLATE if name == "default" else _NAMED_TEMPLATES.replace("*", name)] = template.encode()
    return kept


def add_stop_token(folder: Path, token: int) -> None:
    """Adds an end-of-sequence token to the generation config of the model in `folder`."""
    settings = read_json(file := folder / GENERATION_CONFIG_NAME)
    given = settings.get("eos_token_id")
    stops = given if isinstance(given, list) else [] if given is None else [given]
    if token not in stops:
        settings.pop("_from_model_config", None)  # with it, config.json would count as the true one
        file.write_bytes(json_bytes({**settings, "eos_token_id": [*stops, token]}))


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Writes side files into `folder`. Those that the model has written itself, such as its code, stay."""
    for name, content in contents.items():
        if not (file := folder / name).exists():
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(content)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a path fits one of the patterns, whose wildcards stay within one part of it."""
    return any(name.count("/") == each.count("/") and fnmatchcase(name, each) for each in patterns)


def _code_files(config: Mapping[str, Any], *folders: Path) -> Iterator[Path]:
    """The modules that `auto_map` names, and those that they import."""
    named = config.get("auto_map") or {}
    entries = named.values() if isinstance(named, dict) else [named]
    classes = [each for entry in entries for each in (entry if isinstance(entry, list) else [entry])]
    modules = [each.rpartition(".")[0] for each in classes if isinstance(each, str)]
    for module in modules:  # it grows
        files = (folder / f"{module}.py" for folder in folders if module.isidentifier())
        if file := next(filter(Path.is_file, files), None):
            modules += [each for each in get_relative_imports(file) if each not in modules]
            yield file


def _with_token_map_merged(configs: dict[str, Any]) -> dict[str, Any]:
    """Moves special_tokens_map.json's entries into the tokenizer's config.

    Transformers no longer writes that file, but lets it override the config. A full one would undo the
    special tokens of any tokenizer that the user saves beside the model afterwards.
    """

    def typed(token: Any) -> Any:
        if isinstance(token, list):
            return list(map(typed, token))
        is_token = isinstance(token, dict) and "content" in token
        return {**token, "special": True, "__type": "AddedToken"} if is_token else token

    if not configs.get(_TOKEN_MAP):
        return configs
    settings = configs.get(_TOKENIZER_CONFIG, {})
    if "added_tokens_decoder" not in settings:  # otherwise the map is not read
        settings = {**settings, **{key: typed(token) for key, token in configs[_TOKEN_MAP].items()}}
    return {**configs, _TOKENIZER_CONFIG: settings, _TOKEN_MAP: {}}
