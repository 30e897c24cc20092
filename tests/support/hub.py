"""A Hugging Face Hub on loopback, with one model, for the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40


@contextmanager
def hub(model_id, folder, cache):
    """Yields the environment that points a client here, and the names of the files that it has fetched whole."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"modeling.py": b"raise SystemExit"}
    digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            name = path.rpartition("/")[2]
            if path.startswith(f"/api/models/{model_id}/tree/"):
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
                self.reply(200, json.dumps(tree).encode())
            elif path.startswith(f"/api/models/{model_id}"):
                info = {"id": model_id, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
                self.reply(200, json.dumps(info).encode())
            elif path.startswith(f"/{model_id}/resolve/") and name in files:
                self.send_file(name)
            else:
                self.reply(404, b"{}", **{"X-Error-Code": "RepoNotFound"})

        do_HEAD = do_GET

        def send_file(self, name):
            headers = {"ETag": digests[name], "X-Repo-Commit": COMMIT}
            if "Range" in self.headers:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                self.reply(206, files[name][first : last + 1], **headers)
                return
            if self.command == "GET":
                fetched.append(name)
            self.reply(200, files[name], **headers)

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
