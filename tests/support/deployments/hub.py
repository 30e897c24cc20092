"""A Hugging Face Hub on loopback, with one model, for the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40


@contextmanager
def hub(model_id, folder, cache, *, commit=COMMIT, claimed_size=None, tamper=None):
    """Yields the environment that points a client here, and the names of the files that it has fetched whole.

    claimed_size: what the listing gives for each shard
    tamper:       called with a shard's name, the first byte asked for and the body; returns what is really sent
    """
    files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"modeling.py": b"raise SystemExit"}
    shards = {name for name in files if name.endswith(".safetensors")}
    digests = {name: hashlib.new("sha256" if name in shards else "sha1", files[name]).hexdigest() for name in files}
    fetched = []

    def listed(name):
        entry = {"type": "file", "path": name, "size": len(files[name]), "oid": digests[name][:40]}
        if name in shards:
            size = claimed_size or entry["size"]
            entry |= {"size": size, "lfs": {"oid": digests[name], "size": size, "pointerSize": 130}}
        return entry

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            name = path.rpartition("/")[2]
            if path.startswith(f"/api/models/{model_id}/tree/"):
                self.reply(200, json.dumps([listed(n) for n in files]).encode())
            elif path.startswith(f"/api/models/{model_id}"):
                info = {"id": model_id, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
                self.reply(200, json.dumps(info).encode())
            elif path.startswith(f"/{model_id}/resolve/") and name in files:
                self.send_file(name)
            else:
                self.reply(404, b"{}", **{"X-Error-Code": "RepoNotFound"})

        do_HEAD = do_GET

        def send_file(self, name):
            ranged = "Range" in self.headers
            first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
            body = sent = files[name][int(first) : int(last) + 1 if last else None]
            if self.command == "GET" and not ranged:
                fetched.append(name)
            if self.command == "GET" and tamper and name in shards:
                sent = tamper(name, int(first), body)
            headers = {"ETag": digests[name], "X-Repo-Commit": commit, "Content-Length": len(body)}
            self.reply(206 if ranged else 200, sent, **headers)

        def reply(self, status, body, **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(cache)}, fetched
        finally:
            server.shutdown()
