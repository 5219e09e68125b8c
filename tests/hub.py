"""A stand-in for the Hub on loopback, with just enough of its protocol for the real client."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path).path
        if self.headers.get("Authorization") != "Bearer hf_good" and "validate-yaml" not in path:
            self.answer({"error": "Invalid token"}, 401)
        elif path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            self.server.repositories.setdefault(name, {})
            self.answer({"url": f"{self.server.url}/{name}"})
        elif "/preupload/" in path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            self.answer(
                {"files": [{"path": p, "uploadMode": "regular", "shouldIgnore": False} for p in paths]}
            )
        elif "/flaky/commit/" in path and not self.server.has_failed:
            self.server.has_failed = True
            self.answer({"error": "Storage is full"}, 400)
        elif match := re.match(r"/api/models/(.+)/commit/", path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    content = base64.b64decode(line["value"]["content"])
                    self.server.repositories[match[1]][line["value"]["path"]] = content
                elif line["key"] == "deletedFile":
                    del self.server.repositories[match[1]][line["value"]["path"]]
            self.answer({"commitUrl": f"{self.server.url}/{match[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.answer({})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, rest = re.match(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        files = self.server.repositories.get(name, {})
        if rest.startswith("/resolve/") and (content := files.get(rest.split("/", 3)[3])) is not None:
            self.answer(content, ETag=hashlib.sha256(content).hexdigest())
        elif rest.startswith("/auth-check"):
            self.answer({}, 200 if self.headers.get("Authorization") == "Bearer hf_good" else 403)
        elif re.fullmatch(r"/tree/[^/]+", rest):
            self.answer(
                [{"type": "file", "path": p, "size": len(c), "oid": COMMIT} for p, c in files.items()]
            )
        elif re.fullmatch(r"(/revision/[^/]+)?", rest):
            self.answer({"id": name, "sha": COMMIT, "siblings": [{"rfilename": p} for p in files]})
        else:
            self.answer({}, 404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET


@contextmanager
def stand_in_hub(home):
    """Yields the stored repositories, and the environment for a process that is to use them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.has_failed = False  # a repository named "flaky" refuses its first commit
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ours = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(home),
            "HF_TOKEN": "hf_good",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "NO_PROXY": "127.0.0.1",
        }
        try:
            yield (
                server.repositories,
                {**os.environ, **ours, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"},
            )
        finally:
            server.shutdown()
