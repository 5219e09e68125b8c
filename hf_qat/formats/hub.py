"""Uploads a saved model in one commit, so that the Hub shows a whole model or none."""

import glob
import hashlib
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import (
    HfHubHTTPError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import RepoFile
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_qat.errors import QATError, first_line
from hf_qat.formats.card import added_tags, tagged
from hf_qat.formats.folder import CARD_NAME, digest_of
from hf_qat.formats.record import (
    RECORD_NAME,
    Changes,
    holds_trainers_card,
    plan_changes,
    read_record,
    refuse_shadows,
)
from hf_qat.formats.replacing import LocalFolder
from hf_qat.formats.side_files import kinds_defined_by, names_of_kind
from hf_qat.log import logger


@dataclass(frozen=True)
class Commit:
    """The options of a push, under transformers' names."""

    commit_message: str | None = None
    commit_description: str | None = None
    create_pr: bool | None = None
    tags: Sequence[str] = ()


class HubRepository:
    """Making one checks that a push can work. The repository is created only when there is a model for it."""

    def __init__(
        self,
        name: str,
        token: str | bool | None = None,
        private: bool | None = None,
        revision: str | None = None,
    ) -> None:
        self.name, self._api, self._private, self._revision = name, HfApi(token=token), private, revision
        try:
            if "/" not in name:
                self.name = f"{self._api.whoami()['name']}/{name}"
            if self._check_visibility():
                with self._branch() as branch:
                    refuse_shadows(branch, [ADAPTER_CONFIG_NAME])
            else:
                self._check_creation()
        except QATError:
            raise
        except Exception as error:  # the client's HTTP library has kinds of its own
            raise self._refusal(first_line(error)) from error

    def check_write_access(self) -> None:
        """A pull request does without it."""
        try:
            if self._check_visibility():
                self._api.auth_check(self.name, write=True)
        except OSError as error:
            raise self._refusal(first_line(error)) from error

    def upload(
        self,
        folder: Path,
        commit: Commit,
        card: str | None = None,
        others: Iterable[str] = (),
        by_trainer: bool = False,
    ) -> CommitInfo:
        """Uploads the files in the folder's record, and removes those of ours that they outdate.

        `card` is ours, for a folder that holds the user's. `others` are further files of the folder, which
        replace whatever has their names. If it fails, the error says how to finish it.
        """
        retry, is_new = "push it again.", False
        try:
            is_new = not self._check_visibility()
            with self._branch() as branch:
                if by_trainer and folder.joinpath(CARD_NAME).is_file() and holds_trainers_card(branch):
                    branch.overlook(CARD_NAME)
                contents, changes = _plan_upload(LocalFolder(folder), branch, commit.tags, card, others)
            retry = f"run {self._command(folder, contents, changes.delete, commit)}"
            self._api.create_repo(self.name, private=self._private, exist_ok=True)
            self._check_visibility()
            if self._revision and not self._revision.startswith("refs/pr"):
                with suppress(*[HfHubHTTPError] * bool(commit.create_pr)):  # that needs no write access
                    self._api.create_branch(self.name, branch=self._revision, exist_ok=True)
            additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
            result = self._api.create_commit(
                self.name,
                [*map(CommitOperationDelete, changes.delete), *additions],
                commit_message=commit.commit_message or "Upload model",
                commit_description=commit.commit_description,
                revision=self._revision,
                create_pr=commit.create_pr,
            )
        except QATError:
            raise
        except (Exception, KeyboardInterrupt) as error:
            if is_new:
                self._remove_if_empty()
            cause = (
                "was interrupted" if isinstance(error, KeyboardInterrupt) else f"failed ({first_line(error)})"
            )
            raise QATError(f"The model is saved, but its upload {cause}: {retry}") from error
        if theirs := [name for name in changes.kept if name not in contents and branch.has(name)]:
            logger.info("Kept your %s in %s.", ", ".join(theirs), self.name)
        return result

    def upload_checkpoint(self, folder: Path, place: str, message: str, ignored: list[str]) -> CommitInfo:
        """Into a folder of the repository, since the root is for packed models."""
        return self._api.upload_folder(
            repo_id=self.name,
            folder_path=folder,
            path_in_repo=place,
            ignore_patterns=ignored,
            commit_message=message,
            revision=self._revision,
        )

    def _check_visibility(self) -> bool:
        """Returns whether the repository exists. The Hub ignores `private` for one that does."""
        try:
            is_private = self._api.model_info(self.name).private
        except RepositoryNotFoundError:
            return False
        if self._private and is_private is False:
            raise QATError(
                f"{self.name} is public, and a private repository was asked for: make it private in its "
                "settings on the Hub, or use another name."
            )
        return True

    def _check_creation(self) -> None:
        user = self._api.whoami()
        owners = [each["name"].lower() for each in (user, *user.get("orgs", []))]
        if (owner := self.name.partition("/")[0]).lower() not in owners:
            raise self._refusal(f"you are logged in as {user['name']}, who is no member of {owner}")
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise self._refusal("the token can only read")

    def _refusal(self, cause: str) -> QATError:
        return QATError(f"Cannot push to {self.name} ({cause}): run `hf auth login`, or use another name.")

    @contextmanager
    def _branch(self) -> Iterator["_Branch"]:
        with tempfile.TemporaryDirectory(prefix="hf_qat-") as downloads:
            try:
                branch = _Branch(self._api, self.name, self._revision, downloads)
            except RevisionNotFoundError:  # it will start from the main one
                branch = _Branch(self._api, self.name, None, downloads)
            yield branch

    def _remove_if_empty(self) -> None:
        with suppress(Exception):
            if set(self._api.list_repo_files(self.name, revision=self._revision)) <= {".gitattributes"}:
                self._api.delete_repo(self.name)

    def _command(
        self, folder: Path, contents: Mapping[str, Path | bytes], stale: list[str], commit: Commit
    ) -> str:
        on_disk = [name for name, content in contents.items() if isinstance(content, Path)]
        words = ["hf", "upload", self.name, str(folder), "."]
        words += [f"--include={glob.escape(name)}" for name in (*on_disk, RECORD_NAME)]
        words += [f"--delete={glob.escape(name)}" for name in stale]
        words += [f"--revision={self._revision}"] * bool(self._revision)
        return shlex.join(
            words + ["--create-pr"] * bool(commit.create_pr) + ["--private"] * bool(self._private)
        )


class _Branch:
    """The files of a repository at one revision."""

    def __init__(self, api: HfApi, name: str, revision: str | None, downloads: str) -> None:
        self._api, self._name, self._revision, self._downloads = api, name, revision, downloads
        self._files: dict[str, RepoFile] = {}
        with suppress(RepositoryNotFoundError, RemoteEntryNotFoundError):
            tree = api.list_repo_tree(name, revision=revision, recursive=True)
            self._files = {each.path: each for each in tree if isinstance(each, RepoFile)}

    def __str__(self) -> str:
        return self._name

    def overlook(self, name: str) -> None:
        del self._files[name]

    def has(self, name: str) -> bool:
        return name in self._files

    def path(self, name: str) -> Path:
        options = {"revision": self._revision, "cache_dir": self._downloads}
        return Path(self._api.hf_hub_download(self._name, name, **options))  # type: ignore[call-overload]

    def digest(self, name: str) -> str:
        """The Hub knows that of a large file, so only small ones are downloaded."""
        stored = self._files[name].lfs
        return stored.sha256 if stored else digest_of([self.path(name)])


def _plan_upload(
    folder: LocalFolder, branch: _Branch, tags: Sequence[str], card: str | None, others: Iterable[str]
) -> tuple[dict[str, Path | bytes], Changes]:
    """The contents of the commit by name, and what they change."""
    ours = {name: digest for name, digest in read_record(folder).items() if folder.has(name)}
    contents: dict[str, Path | bytes] = {name: folder.path(name) for name in ours}
    if ours.get(CARD_NAME) and folder.digest(CARD_NAME) == ours[CARD_NAME]:
        card = folder.path(CARD_NAME).read_text(encoding="utf-8")
    elif CARD_NAME in ours:  # as its user has edited it
        card = None
    if card is not None:
        earlier_tags = added_tags(branch.path(CARD_NAME)) if branch.has(CARD_NAME) else []
        written = tagged(card, [*earlier_tags, *tags]).encode()
        if (digest := hashlib.sha256(written).hexdigest()) != ours.get(CARD_NAME):
            contents[CARD_NAME], ours[CARD_NAME] = written, digest

    changes = plan_changes(branch, ours)
    contents = {name: contents[name] for name in changes.write}
    if CARD_NAME in changes.kept and set(tags) - set(added_tags(branch.path(CARD_NAME))):
        contents[CARD_NAME] = tagged(branch.path(CARD_NAME).read_text(encoding="utf-8"), tags).encode()
    # A tokenizer or processor that the user saved beside the model is the one that goes with it.
    their_kinds = kinds_defined_by(lambda name: folder.has(name) and folder.digest(name) != ours.get(name))
    theirs = [name for kind in their_kinds for name in names_of_kind(folder.folder, kind)]
    contents |= {name: folder.path(name) for name in (*theirs, *others)}
    changes.delete[:] = [name for name in changes.delete if name not in contents]
    return {**contents, RECORD_NAME: changes.record_bytes()}, changes
