"""A loopback proxy in front of the S3 server, which a test can make fail, stall or lie."""

import contextlib
import dataclasses
import http.client
import http.server
import threading
from urllib.parse import urlsplit


@dataclasses.dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    endpoint: str

    def forward(self):
        """The S3 server's reply: status, headers and body."""
        link = http.client.HTTPConnection(urlsplit(self.endpoint).netloc, timeout=60)
        with contextlib.closing(link):
            link.request(self.method, self.path, self.body, self.headers)
            reply = link.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()

    def writes(self, part):
        return self.method == "PUT" and part in self.path


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint, self.url = endpoint, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.stalled = [], []
        self._released = threading.Event()
        self.heal()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def heal(self):
        # Gives a request's reply, or None to hang up.
        self.rule = Request.forward
        self.release()

    def release(self):
        self._released.set()

    def cut(self, condition=lambda request: True):
        self.rule = lambda request: None if condition(request) else request.forward()

    def stall(self, condition=lambda request: True):
        """Such requests get no answer until `release`, `stall` or `heal`, and then go through."""
        earlier, released = self._released, threading.Event()

        def rule(request):
            if condition(request):
                self.stalled.append(request)
                released.wait()
            return request.forward()

        self.stalled, self._released, self.rule = [], released, rule
        earlier.set()

    def close(self):
        self.heal()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that are killed or cancelled hang up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = Request(self.command, self.path, dict(self.headers), body, self.server.endpoint)
        self.server.requests.append((self.command, self.path))
        reply = self.server.rule(request)
        if reply is None:
            self.close_connection = True
            return
        status, headers, body = reply
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass
