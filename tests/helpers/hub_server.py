"""As much of the Hub's protocol as its client needs, served on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

NAME = "acme/tiny"


class Hub(http.server.ThreadingHTTPServer):
    """Serves one repository, as a model and as a dataset.

    Files in `broken` fail, and with `stalls` nothing is listed.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.fetched, self.broken = {}, set(), set()
        self.stalls, self.closed = False, threading.Event()

    def commit(self, folders, **texts):
        """`folders` maps a place in the repository to a folder. `texts` are more files."""
        files = {
            place + file.relative_to(folder).as_posix(): file.read_bytes()
            for place, folder in folders.items()
            for file in folder.rglob("*")
            if file.is_file()
        }
        self.head = f"{len(self.commits) + 1:040x}"
        self.commits[self.head] = files | {name: text.encode() for name, text in texts.items()}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        kind, revision, name = [*path.partition(f"{NAME}/")[2].split("/", 2), "", ""][:3]
        commit = revision if revision in hub.commits else hub.head
        files = hub.commits[commit]
        if kind != "resolve" and hub.stalls:
            hub.closed.wait()
        elif kind == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            self._answer(json.dumps(entries).encode(), commit)
        elif kind != "resolve":
            self._answer(json.dumps({"id": NAME, "sha": commit}).encode(), commit)
        elif name in files and name not in hub.broken:
            hub.fetched.add(name)
            self._answer(files[name], commit)
        else:
            self.send_error(403)

    do_HEAD = do_GET

    def _answer(self, data, commit):
        self.send_response(200)
        headers = {"Content-Length": len(data), "ETag": _digest(data), "X-Repo-Commit": commit}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
