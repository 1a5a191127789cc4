"""A stand-in for the Hub's data set API, on loopback."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
URL = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info|resolve)/([^/]+))?/?(.*)")


def entry(path, files):
    if path in files:
        return {"type": "file", "path": path, "size": len(files[path]), "oid": hashlib.sha1(files[path]).hexdigest()}
    return {"type": "directory", "path": path, "oid": COMMIT}


@dataclass
class Hub:
    url: str = ""
    sent: int = 0  # bytes of files
    reads: list[str] = field(default_factory=list)  # the file of each read
    down_until: float = 0
    on_read: object = None  # called with the file's name before each read; if it returns true, the connection drops

    def go_down(self, seconds):
        self.down_until = time.monotonic() + seconds


@contextmanager
def hub(repositories):
    """`repositories` maps an id to its files, or to "gated"."""
    state = Hub()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def reply(self, status, body=b"", **headers):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content_Length": len(body), "X_Repo_Commit": COMMIT, **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def do_GET(self):
            url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if time.monotonic() < state.down_until:
                return self.reply(503)
            found = URL.fullmatch(unquote(url.path))
            name, action, revision, path = found.groups() if found else (None,) * 4
            if (files := repositories.get(name)) is None:
                return self.reply(404, X_Error_Code="RepoNotFound")
            if files == "gated":
                return self.reply(401, X_Error_Code="GatedRepo")
            paths = sorted({*files, *(name.rpartition("/")[0] for name in files)} - {""})
            if action == "tree" and (not path or path in paths):
                below = [p for p in paths if p.startswith(f"{path}/" if path else "")]
                deep = "recursive=true" in url.query.lower()
                return self.reply(200, [entry(p, files) for p in below if deep or p.rpartition("/")[0] == path])
            if action == "paths-info":
                wanted = re.findall(r"paths=([^&]+)", unquote(sent.decode()))
                return self.reply(200, [entry(p, files) for p in paths if p in wanted])
            if action in (None, "revision"):
                return self.reply(
                    200, {"id": name, "sha": revision or COMMIT, "siblings": [{"rfilename": p} for p in files]}
                )
            if path not in files:
                return self.reply(404, X_Error_Code="EntryNotFound")
            start, end = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            part = files[path][int(start) : int(end) + 1 if end else None]
            if self.command == "GET" and path != "README.md":
                state.reads.append(path)
                if state.on_read and state.on_read(path):
                    return None
                state.sent += len(part)
            return self.reply(206 if "Range" in self.headers else 200, part, ETag=f'"{entry(path, files)["oid"]}"')

        do_HEAD = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            state.url = f"http://127.0.0.1:{server.server_port}"
            yield state
        finally:
            server.shutdown()
