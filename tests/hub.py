"""A stand-in for the Hub on loopback, with just enough of its protocol for the real client."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_good"


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=dict)
    """The files of each, oldest first."""
    branches: dict = field(default_factory=dict)

    def __post_init__(self):
        self.commit({})

    @property
    def files(self):
        return self.at("main")

    def at(self, revision):
        return self.commits[self.branches.get(revision, revision)]

    def commit(self, files, branch="main"):
        self.branches[branch] = os.urandom(20).hex()
        self.commits[self.branches[branch]] = files
        return self.branches[branch]

    def add(self, files, branch="main", prefix=""):
        """`files` is a folder, or contents by name."""
        if not isinstance(files, dict):
            found = filter(Path.is_file, Path(files).rglob("*"))
            files = {file.relative_to(files).as_posix(): file.read_bytes() for file in found}
        earlier = self.at(branch if branch in self.branches else "main")
        return self.commit({**earlier, **{prefix + name: each for name, each in files.items()}}, branch)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def missing(self, what, **headers):
        self.answer({}, 404, **{"X-Error-Code": f"{what}NotFound"}, **headers)

    @property
    def is_known(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path).path
        repositories = self.server.repositories
        if "validate-yaml" in path:
            return self.answer({})
        if not self.is_known:
            return self.answer({"error": "Invalid token"}, 401)
        if path.startswith("/api/repos/"):
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            if self.command == "DELETE":
                del repositories[name]
            elif name not in repositories:
                repositories[name] = Repository(asked.get("private") or asked.get("visibility") == "private")
            return self.answer({"url": f"{self.server.url}/{name}"})
        name, action, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/([^/]+)/(.+)", path).groups()
        repository, branch = repositories[name], unquote(branch)
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = [{"path": each, "uploadMode": "regular", "shouldIgnore": False} for each in paths]
            return self.answer({"files": modes})
        if action == "branch":
            repository.branches.setdefault(branch, repository.branches["main"])
            return self.answer({})
        if self.server.failures:
            self.server.failures -= 1
            return self.answer({"error": "Storage is full"}, 400)
        files = dict(repository.at(branch))
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = repository.commit(files, branch)
        return self.answer({"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})

    do_DELETE = do_POST

    def do_GET(self):
        path = urlsplit(self.path).path
        if path == "/api/whoami-v2":
            return self.answer({"name": "me", "orgs": []}) if self.is_known else self.answer({}, 401)
        parts = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/([^/]+)(?:/([^/]+))?)?(?:/(.*))?", path)
        name, action, revision, file = map(unquote, parts.groups("")) if parts else [""] * 4
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and not self.is_known):
            return self.missing("Repo")
        if action == "auth-check":
            return self.answer({}, 200 if self.is_known else 403)
        commit = repository.branches.get(revision or "main", revision)
        if commit not in repository.commits:
            return self.missing("Revision")
        files, headers = repository.commits[commit], {"X-Repo-Commit": commit}
        if action == "resolve" and file in files:
            return self.answer(files[file], ETag=hashlib.sha256(files[file]).hexdigest(), **headers)
        if action == "tree" and (inside := [each for each in files if each.startswith(file)]):
            return self.answer([_entry(each, files[each]) for each in inside])
        if action in ("", "revision"):
            siblings = [{"rfilename": each} for each in files]
            return self.answer(
                {"id": name, "sha": commit, "private": repository.private, "siblings": siblings}
            )
        return self.answer([]) if action == "tree" and not file else self.missing("Entry", **headers)

    do_HEAD = do_GET


def _entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    large = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
    return {**entry, "lfs": large} if name.endswith((".safetensors", ".gguf")) else entry


@contextmanager
def stand_in_hub():
    """Its `repositories` are by name. It refuses as many commits as `failures` says."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.failures = {}, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
