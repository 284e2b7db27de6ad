"""A hub on loopback that serves one folder as one model, and can cut its replies short."""

import hashlib
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "c" * 40
LISTING = "listing"


@contextmanager
def hub(folder):
    """Set `cuts[name]` to break that many replies. `sent` counts the replies by file name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.cuts, server.sent = folder, Counter(), Counter()
        server.indexed_commit = COMMIT
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, body = self._find(unquote(urlparse(self.path).path))
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
            body = b""
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.server.sent[name] += 1
            cut = self.server.sent[name] <= self.server.cuts[name]
            self.wfile.write(b"" if cut else body)

    do_HEAD = do_GET

    def _find(self, path):
        folder = self.server.folder
        if "/resolve/" in path:
            name = path.split("/resolve/")[1].split("/", 1)[1]
            return name, (folder / name).read_bytes() if (folder / name).is_file() else None
        if "/tree/" in path:
            if not path.endswith(COMMIT):
                return LISTING, None
            files = [
                {
                    "type": "file",
                    "path": str(file.relative_to(folder)),
                    "size": file.stat().st_size,
                    "oid": hashlib.sha1(file.read_bytes()).hexdigest(),
                }
                for file in folder.rglob("*")
                if file.is_file()
            ]
            return LISTING, json.dumps(files).encode()
        return "info", json.dumps({"id": "some/model", "sha": self.server.indexed_commit}).encode()

    def log_message(self, *arguments):
        pass
