"""Uploads a saved model in one commit, so that the Hub shows a whole model or none."""

import glob
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_qat.errors import QATError, first_line
from hf_qat.log import logger
from hf_qat.serialization.atomic import link_or_copy, writing_to
from hf_qat.serialization.card import added_tags, tagged
from hf_qat.serialization.folder import CARD_NAME, digest_of
from hf_qat.serialization.record import (
    RECORD_NAME,
    LocalFolder,
    holds_trainers_card,
    is_card,
    plan_changes,
    read_record,
    refuse_shadows,
)
from hf_qat.serialization.redaction import without_private
from hf_qat.serialization.side_files import kind_of, kinds_defined_by, names_of_kinds

RETRY_NAME = ".upload"
"""The folder from which the printed command finishes an upload that broke off."""
Contents = Mapping[str, Path | bytes]
_EDITED = "edited "
"""Marks the digest of a card that its user edited in the folder. Only another edit replaces it."""


@dataclass(frozen=True)
class Upload:
    """A saved model's folder, with what else goes to the Hub and transformers' options for a push."""

    folder: Path
    commit_message: str | None = None
    commit_description: str | None = None
    create_pr: bool | None = None
    tags: Sequence[str] = ()
    written: Mapping[str, bytes] = field(default_factory=dict)
    """Our card and side files, for where the folder holds the user's under their names."""
    of_trainer: Contents | None = None
    """The other files of a `Trainer`, which replace whatever has their names."""


@dataclass(frozen=True)
class Commit:
    """The changes that one commit makes to a repository."""

    additions: Contents
    deletions: list[str]
    kept: list[str]
    """The user's files on the Hub, which stay in the place of ours."""


class HubRepository:
    """A model repository on the Hub.

    Making this object checks that a push can work. The repository is created only by the first upload.
    """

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
        """Refuses a token that cannot write to the repository. A pull request needs no such access."""
        try:
            if self._check_visibility():
                self._api.auth_check(self.name, write=True)
        except OSError as error:
            raise self._refusal(first_line(error)) from error

    def upload(self, upload: Upload) -> CommitInfo:
        """Uploads the files in the folder's record, and removes those of ours that they outdate.

        If it fails, the error says how to finish it.
        """
        commit, is_new = None, False
        try:
            is_new = not self._check_visibility()
            with self._branch() as branch:
                commit = _plan_commit(upload, branch)
            self._api.create_repo(self.name, private=self._private, exist_ok=True)
            self._check_visibility()
            if self._revision and not self._revision.startswith("refs/pr"):
                with suppress(*[HfHubHTTPError] * bool(upload.create_pr)):  # that needs no write access
                    self._api.create_branch(self.name, branch=self._revision, exist_ok=True)
            result = self.commit(commit, upload)
        except QATError:
            raise
        except (Exception, KeyboardInterrupt) as error:
            if is_new:
                self._remove_if_empty()
            cause = f"failed ({first_line(error)})" if isinstance(error, Exception) else "was interrupted"
            retry = "push it again." if commit is None else f"run {self._command(commit, upload)}"
            raise QATError(f"The model is saved, but its upload {cause}: {retry}") from error
        shutil.rmtree(upload.folder / RETRY_NAME, ignore_errors=True)
        if commit.kept:
            logger.info("Kept your %s in %s.", ", ".join(commit.kept), self.name)
        return result

    def commit(self, commit: Commit, upload: Upload) -> CommitInfo:
        """Makes one commit, with the message and the options of `upload`."""
        additions = [CommitOperationAdd(name, content) for name, content in commit.additions.items()]
        return self._api.create_commit(
            self.name,
            [*map(CommitOperationDelete, commit.deletions), *additions],
            commit_message=upload.commit_message or "Upload model",
            commit_description=upload.commit_description,
            revision=self._revision,
            create_pr=upload.create_pr,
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
    def _branch(self) -> Iterator[LocalFolder]:
        """The revision that a push goes to. One that is yet to be made will start from the main branch."""
        exists = self._revision and self._api.revision_exists(self.name, self._revision)
        with tempfile.TemporaryDirectory(prefix="hf_qat-") as downloads:
            yield _Branch(Path(downloads), self._api, self.name, self._revision if exists else None)

    def _remove_if_empty(self) -> None:
        with suppress(Exception):
            if set(self._api.list_repo_files(self.name, revision=self._revision)) <= {".gitattributes"}:
                self._api.delete_repo(self.name)

    def _command(self, commit: Commit, upload: Upload) -> str:
        """The `hf upload` command that makes this commit, from a new folder of links to just its files."""
        shutil.rmtree(folder := upload.folder / RETRY_NAME, ignore_errors=True)
        with writing_to(folder):
            for name, content in commit.additions.items():
                (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(content, file) if isinstance(content, Path) else file.write_bytes(content)
        words = ["hf", "upload", self.name, str(folder), "."]
        words += [f"--delete={glob.escape(name)}" for name in commit.deletions]
        words += [f"--revision={self._revision}"] * bool(self._revision)
        words += ["--create-pr"] * bool(upload.create_pr) + ["--private"] * bool(self._private)
        return shlex.join(words)


class _Branch(LocalFolder):
    """One revision of a repository, as a folder into which each file is downloaded when it is asked for."""

    def __init__(self, folder: Path, api: HfApi, name: str, revision: str | None) -> None:
        super().__init__(folder)
        self._api, self._name, self._revision = api, name, revision
        self._files: dict[str, RepoFile] = {}
        with suppress(RepositoryNotFoundError, RemoteEntryNotFoundError):
            tree = api.list_repo_tree(name, revision=revision, recursive=True)
            self._files = {each.path: each for each in tree if isinstance(each, RepoFile)}

    def __str__(self) -> str:
        return self._name

    def names(self) -> list[str]:
        return [name for name in self._files if "/" not in name]

    def has(self, name: str) -> bool:
        return name in self._files

    def path(self, name: str) -> Path:
        file = self._api.hf_hub_download(self._name, name, revision=self._revision, cache_dir=self.folder)
        return Path(file)

    def digest(self, name: str) -> str:
        """The Hub knows the digest of a large file, so only small ones are downloaded."""
        stored = self._files[name].lfs
        return stored.sha256 if stored else super().digest(name)


def _plan_commit(upload: Upload, branch: LocalFolder) -> Commit:
    """The commit that brings the files in the folder's record to `branch`, without their private parts."""
    folder = LocalFolder(upload.folder)
    ours = {name: digest for name, digest in read_record(folder).items() if folder.has(name)}
    # A tokenizer or processor that the user saved beside the model is the one that goes with it.
    their_kinds = kinds_defined_by(lambda name: folder.has(name) and folder.digest(name) != ours.get(name))
    written = {name: each for name, each in upload.written.items() if kind_of(name) not in their_kinds}
    local: Contents = written | {name: folder.path(name) for name in ours}
    contents = {name: without_private(name, each) for name, each in local.items()}
    # What is redacted, or is not in the folder at all, has no digest in the record yet.
    ours |= {name: digest_of([each]) for name, each in contents.items() if isinstance(each, bytes)}

    replaceable = [CARD_NAME] * (upload.of_trainer is not None and holds_trainers_card(branch))
    for name in filter(is_card, contents):
        text = card.read_bytes() if isinstance(card := contents[name], Path) else card
        if digest_of([text]) != ours[name]:
            ours[name] = _EDITED + digest_of([text])
            if branch.has(name) and read_record(branch).get(name) == _EDITED + branch.digest(name):
                replaceable.append(name)
        elif name == CARD_NAME:
            earlier = added_tags(branch.path(name)) if branch.has(name) else []
            contents[name] = tagged(text.decode(), [*earlier, *upload.tags]).encode()
            ours[name] = digest_of([contents[name]])

    changes = plan_changes(branch, folder, ours, replaceable)
    additions = {name: contents[name] for name in changes.write} | dict(changes.made)
    if CARD_NAME in changes.kept and set(upload.tags) - set(added_tags(branch.path(CARD_NAME))):
        additions[CARD_NAME] = tagged(branch.path(CARD_NAME).read_text("utf-8"), upload.tags).encode()
    additions |= {name: folder.path(name) for name in names_of_kinds(upload.folder, their_kinds)}
    additions |= {name: without_private(name, each) for name, each in (upload.of_trainer or {}).items()}
    additions[RECORD_NAME] = changes.made[RECORD_NAME]
    return Commit(
        additions,
        deletions=[name for name in changes.delete if name not in additions],
        kept=[name for name in changes.kept if name not in additions and branch.has(name)],
    )
