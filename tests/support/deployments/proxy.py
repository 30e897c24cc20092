"""A site's HTTP proxy, which notes each request and refuses it."""

import socketserver
import threading
from contextlib import contextmanager


class _Refuse(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.requests.append(self.rfile.readline().decode().strip())
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")


@contextmanager
def site_proxy(host="127.0.0.1"):
    """Has `.requests`, the first line of each, and `.env`, the variables that send everything its way."""
    with socketserver.ThreadingTCPServer((host, 0), _Refuse) as proxy:
        url = f"http://{host}:{proxy.server_address[1]}"
        proxy.daemon_threads, proxy.requests = True, []
        proxy.env = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], url)
        proxy.env |= {"no_proxy": "", "NO_PROXY": ""}
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
