"""Where a model came from, so that its teacher, tokenizer and side files come from the same commit."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import ModelCardData, is_offline_mode, snapshot_download
from transformers import PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_qat.errors import QATError, first_line
from hf_qat.log import logger
from hf_qat.serialization import folder as folders
from hf_qat.serialization.ancestor import SOURCE_KEY, Ancestor, licence_of
from hf_qat.serialization.folder import CARD_NAME, config_file, read_card_data, read_json, remembered_digest
from hf_qat.serialization.manifest import Manifest
from hf_qat.serialization.redaction import last_part, unsaved
from hf_qat.serialization.side_files import (
    PATTERNS,
    TOKENIZER,
    kind_of,
    read_side_files,
    side_file_names,
    vocabularies_named_in,
    with_chat_templates,
)

HUB_OPTIONS = ("token", "cache_dir", "local_files_only")
_OPENING: ContextVar["Source | None"] = ContextVar("opening", default=None)


@dataclass(frozen=True)
class Source:
    """A folder, or one commit of a Hub model, with the options that it is opened with."""

    name: str
    """The path or Hub id, as the user gave it."""
    folder: Path | None
    """The absolute place of its config.json, in the cache for a Hub model. None if it came from no files."""
    is_on_hub: bool = False
    subfolder: str = ""
    variant: str | None = None
    trust_remote_code: bool = False
    attn_implementation: str | None = None
    hub_options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    files: tuple[Path, ...] = ()
    """The weight files, once transformers has chosen them."""
    chat_templates: Mapping[str, str] | None = field(default=None, repr=False, compare=False)
    """Chat templates, by name, that replace its own in its tokenizer and its side files."""
    stop_token: int | None = None
    """The token that ends a trained reply. A saved model stops there too."""

    @classmethod
    def open(
        cls,
        name: "str | os.PathLike[str] | Source",
        revision: str | None = None,
        subfolder: str | None = None,
        variant: str | None = None,
        trust_remote_code: bool | None = None,
        attn_implementation: str | None = None,
        **hub_options: Any,
    ) -> "Source":
        """Finds a model's config, and pins a branch or tag to its commit. It reads no weights."""
        if isinstance(name, Source):
            return name
        subfolder, hub_options = (subfolder or "").strip("/"), kept_hub_options(hub_options)
        file = config_file(os.fspath(name), revision=revision, subfolder=subfolder, **hub_options)
        how = (subfolder, variant, bool(trust_remote_code), attn_implementation, hub_options)
        source = cls(os.fspath(name), file.parent.absolute(), not Path(name).is_dir(), *how)
        _ = source.manifest  # for its errors
        return source

    @staticmethod
    def being_opened() -> "Source | None":
        """The source whose `opening` is under way, if any."""
        return _OPENING.get()

    @contextmanager
    def opening(self) -> Iterator[None]:
        """A model that is loaded inside has this source, even if its weights are given as a state dict."""
        token = _OPENING.set(self)
        try:
            yield
        finally:
            _OPENING.reset(token)

    @property
    def location(self) -> str:
        """What `from_pretrained` takes with `options()`, whatever the working directory is by then."""
        return self.name if self.is_on_hub or self.folder is None else str(self._root)

    @property
    def revision(self) -> str | None:
        return self._root.name if self.is_on_hub and self.folder else None

    def options(self) -> dict[str, Any]:
        """The options for any `from_pretrained`: a config's, a model's, a tokenizer's or a processor's."""
        return {**self.download_options(), "trust_remote_code": self.trust_remote_code}

    def download_options(self) -> dict[str, Any]:
        return {**self.hub_options, "revision": self.revision, "subfolder": self.subfolder}

    def config(self) -> dict[str, Any]:
        """Its config.json, as it is written."""
        return read_json(self.folder / CONFIG_NAME) if self.folder else {}

    @cached_property
    def manifest(self) -> Manifest | None:
        """What hf_qat recorded when it saved the model. None for a float model."""
        return Manifest.from_config(self.config(), self.name)

    def require_manifest(self) -> Manifest:
        if self.manifest is None:
            raise QATError(f"{self.name} is a float model: give a model that hf_qat saved.")
        return self.manifest

    def require_trust(self) -> None:
        """Refuses a model with its own code unless that is trusted: a built-in class may share its name."""
        recorded = self.manifest.settings.get(SOURCE_KEY, {}) if self.manifest else {}
        if recorded.get("has_own_code") and not self.trust_remote_code:
            raise QATError(
                f"{self.name} was quantized with its own code: read that, and pass --trust_remote_code, or "
                "trust_remote_code=True in Python."
            )

    def has(self, name: str) -> bool:
        return folders.has_file(self.location, name, self.download_options())

    def weight_files(self) -> list[Path]:
        if self.files or self.folder is None:
            return list(self.files)
        try:
            return folders.weight_files(self.location, self.variant, **self.download_options())
        except OSError as error:
            raise QATError(
                f"The weights of {self.name} cannot be fetched ({first_line(error)}): check the connection."
            ) from error

    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.weight_files())

    @cached_property
    def identity(self) -> str:
        """A string that changes whenever the model does: a Hub commit, or a digest of local files."""
        if self.is_on_hub or self.folder is None:
            return f"{self.name} {self.revision} {self.subfolder} {self.variant or ''}".strip()
        return remembered_digest([self.folder / CONFIG_NAME, *self.weight_files()])

    @cached_property
    def side_files(self) -> dict[str, bytes]:
        """The contents of its side files. They are held, since the folder may be gone by the save."""
        if self.folder is None or not self.folder.is_dir():
            return {}
        files = read_side_files(self.folder, self._fetched_root)
        return with_chat_templates(files, self.chat_templates) if self.chat_templates else files

    def hold(self) -> None:
        """Reads now all that a save will take from the source."""
        _ = self.side_files, self.ancestor

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if TOKENIZER not in map(kind_of, self.side_files):
            raise QATError(f"{self.name} has no tokenizer: save one beside it.")
        is_beside = TOKENIZER in map(kind_of, side_file_names(self._root / self.subfolder))
        options = self.options() if is_beside else {**self.options(), "subfolder": ""}
        tokenizer = folders.load_tokenizer(self.location, **options)
        if named := self.chat_templates:
            tokenizer.chat_template = named["default"] if list(named) == ["default"] else dict(named)
        return tokenizer

    def card_metadata(self) -> ModelCardData:
        """The front matter of its card. A model in a subfolder that has none takes the root's."""
        own = read_card_data(self._fetched_root / self.subfolder / CARD_NAME)
        return own if own.to_dict() else read_card_data(self._root / CARD_NAME)

    @cached_property
    def ancestor(self) -> Ancestor | None:
        """The float model that a model from this source descends from: itself, unless hf_qat saved it."""
        if self.folder is None:
            return None
        if self.manifest is None:
            card, place = self.card_metadata(), (self.name, self.revision, self.subfolder, self.variant)
            has_own_code = self.trust_remote_code and bool(folders.own_auto_class(self.config()))
            itself = Ancestor(*place, has_own_code=has_own_code, licence=licence_of(card))
            return itself if self.is_on_hub else itself.in_folder(self._root, card, lambda: self.identity)
        if SOURCE_KEY in self.manifest.settings:
            return Ancestor.from_dict(self.manifest.settings[SOURCE_KEY])
        if not (name := self.manifest.base_model):  # a path or a Hub id, in the files of the first release
            return None
        with suppress(QATError):
            if (found := self.beside(name)).manifest is None:
                return found.ancestor
        return Ancestor(last_part(name))

    def float_source(self) -> "Source":
        """Opens the `ancestor`, at the same commit or with the same contents."""
        if (ancestor := self.ancestor) is not None:
            own = [self.location] if self.manifest is None else []
            for place in [*own, *ancestor.places(near=self._root.parent)]:
                with suppress(QATError, OSError):
                    how = {"subfolder": ancestor.subfolder, "variant": ancestor.variant}
                    found = self.beside(place, revision=ancestor.revision, **how)
                    if ancestor.digest in (None, found.identity):
                        return found
        known_as = f", {ancestor.name}," if ancestor else ""
        raise QATError(
            f"The float model behind {self.name or 'this one'}{known_as} cannot be found, or has changed: "
            "name it with --teacher, or teacher= in Python."
        )

    def beside(self, name: str | Path, **options: Any) -> "Source":
        """Another model, opened in the same way. The ancestor's Hub id stands for the ancestor's commit."""
        if self.manifest is None:
            ancestor = Ancestor(self.name, self.revision, self.subfolder)
        else:
            ancestor = Ancestor.from_dict(self.manifest.settings.get(SOURCE_KEY, {"name": ""}))
        if str(name) == ancestor.name and not (options.get("revision") or options.get("subfolder")):
            options |= {"revision": ancestor.revision, "subfolder": ancestor.subfolder}
        options.update(trust_remote_code=self.trust_remote_code, attn_implementation=self.attn_implementation)
        return Source.open(name, **self.hub_options, **options)

    @property
    def _root(self) -> Path:
        assert self.folder is not None
        return [self.folder, *self.folder.parents][len(PurePosixPath(self.subfolder).parts)]

    @cached_property
    def _fetched_root(self) -> Path:
        """The root of the folder or repository, once its side files and card are downloaded."""
        if not self.is_on_hub or is_offline_mode() or self.hub_options.get("local_files_only"):
            return self._root
        places = {"", f"{self.subfolder}/".lstrip("/")}
        names = (*PATTERNS, CARD_NAME, GENERATION_CONFIG_NAME)
        fetch = partial(snapshot_download, self.name, revision=self.revision, **self.hub_options)
        try:
            fetch(allow_patterns=[place + name for place in places for name in names])
            if named := vocabularies_named_in(self._root.glob("*.py")):
                fetch(allow_patterns=sorted(named))
        except OSError as error:  # the weights were in the cache, and a float model would load too
            logger.warning(
                "Only the cached side files of %s can be saved (%s).", self.name, first_line(error)
            )
        return self._root


def kept_hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that a `Source` keeps for later downloads."""
    kept = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
    return {**kept, "token": unsaved(kept.get("token"))}
