"""Uploads the files of a saved model."""

import glob
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import HfApi


class HubRepository:
    """Making one creates the repository, which shows early whether the user may write to it."""

    def __init__(self, name: str, token: str | bool | None = None, private: bool | None = None) -> None:
        self._api = HfApi(token=token)
        self.name = self._api.create_repo(name, private=private, exist_ok=True).repo_id
        self._api.auth_check(self.name, write=True)

    def upload(
        self,
        folder: Path,
        names: Iterable[str],
        message: str | None = None,
        revision: str | None = None,
        create_pr: bool | None = None,
    ) -> None:
        """Uploads the named files and the tokenizer's, and removes the weights of an earlier upload."""
        if revision is not None and not revision.startswith("refs/pr"):
            self._api.create_branch(self.name, branch=revision, exist_ok=True)
        self._api.upload_folder(
            repo_id=self.name,
            folder_path=folder,
            allow_patterns=[
                *map(glob.escape, names),
                "tokenizer*",
                "*chat_template*",
                "vocab.*",
                "merges.txt",
            ],
            delete_patterns=["model*.safetensors", "model.safetensors.index.json"],
            commit_message=message or "Upload model",
            revision=revision,
            create_pr=create_pr,
        )
