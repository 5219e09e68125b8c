"""Uploads a saved model in one commit, so that the Hub shows a whole model or none."""

import glob
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
from hf_qat.formats.atomic import link_or_copy, writing_to
from hf_qat.formats.folder import digest_of
from hf_qat.formats.record import refuse_shadows
from hf_qat.formats.upload_plan import Commit, Upload, plan_commit
from hf_qat.log import logger

RETRY_NAME = ".upload"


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
                commit = plan_commit(upload, branch)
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
            cause = (
                "was interrupted" if isinstance(error, KeyboardInterrupt) else f"failed ({first_line(error)})"
            )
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
        return shlex.join(
            words + ["--create-pr"] * bool(upload.create_pr) + ["--private"] * bool(self._private)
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

    def names(self) -> list[str]:
        return [name for name in self._files if "/" not in name]

    def has(self, name: str) -> bool:
        return name in self._files

    def path(self, name: str) -> Path:
        options = {"revision": self._revision, "cache_dir": self._downloads}
        return Path(self._api.hf_hub_download(self._name, name, **options))  # type: ignore[call-overload]

    def digest(self, name: str) -> str:
        """The Hub knows the digest of a large file, so only small ones are downloaded."""
        stored = self._files[name].lfs
        return stored.sha256 if stored else digest_of([self.path(name)])
