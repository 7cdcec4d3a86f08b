"""A small Hugging Face hub on this machine, which serves folders as models."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

COMMIT = "c0ffee" * 6 + "c0de"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.models = {}  # folders, by name
        self.down = None  # a pattern of the paths that get a 503
        self.downloads = []  # the files that were read whole


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.server.down and re.search(self.server.down, path):
            return self.answer(503)
        name, kind, file = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path).groups()
        folder = self.server.models[name]
        files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        if kind == "tree":
            tree = [{"type": "file", "path": each, "size": len(raw), "oid": etag(raw)} for each, raw in files.items()]
            return self.answer(200, json.dumps(tree).encode())
        if file not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, files[file][int(span[1]) : int(span[2]) + 1])
        self.server.downloads += [file] if self.command == "GET" else []
        self.answer(200, files[file], {"ETag": etag(files[file])})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body), "X-Repo-Commit": COMMIT} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def etag(raw):
    return hashlib.sha1(raw).hexdigest()


@contextlib.contextmanager
def local_hub(cache):
    """Inside it, this process knows no other hub, and keeps its downloads in `cache`."""
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
        }
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        with (
            mock.patch.multiple(constants, **settings),
            mock.patch.object(hf_api.api, "endpoint", url),
            mock.patch("huggingface_hub.utils._http.time"),  # the client's pauses between tries
        ):
            yield hub
        hub.shutdown()
