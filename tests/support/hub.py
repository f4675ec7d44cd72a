"""A stand-in for the Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@contextmanager
def mock_hub(repository, commits, refs):
    """`commits` has each one's folder, and `refs` each branch's commit. Set `is_away` for an outage."""

    def file_reply(revision, name):
        if not (path := commits[commit := refs.get(revision, revision)] / name).is_file():
            return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        content = path.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content

    def listing_reply(kind, commit):
        paths = sorted(commits[commit].iterdir())
        tree = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": p.name} for p in paths]
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": p.name} for p in paths]}
        return 200, {}, json.dumps(tree if kind == "tree" else info).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if server.is_away:
                return
            status, headers, body = 404, {}, b""
            if file := re.match(f"/{repository}/resolve/([^/]+)/([^?]+)", self.path):
                status, headers, body = file_reply(*file.groups())
            elif listing := re.match(rf"/api/models/{repository}/(tree|revision)/(\w+)", self.path):
                status, headers, body = listing_reply(*listing.groups())
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.is_away = f"http://127.0.0.1:{server.server_port}", False
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
