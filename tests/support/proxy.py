"""A loopback proxy in front of a server, which can delay, repeat, reorder and cut what passes."""

import contextlib
import random
import re
import socket
import socketserver
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit


class Cut(bytes):
    """All that the client gets of a reply before the proxy hangs up."""


def read_message(stream):
    """One request or reply as it was sent; nothing if it did not come whole."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (line := stream.readline()):
            return b""
        head += line
    length = re.search(rb"(?im)^content-length: *(\d+)", head)
    body = stream.read(int(length[1])) if length else b""
    return head + body if not length or len(body) == int(length[1]) else b""


class Proxy(socketserver.ThreadingTCPServer):
    """`rule` is given each request's bytes, and returns the reply's. It begins as `forward`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address_file):
        super().__init__(("127.0.0.1", 0), _Handler)
        self._address_file = Path(address_file)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.rule = self.forward
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def forward(self, request):
        """The server's reply, or an empty `Cut` while it is down."""
        with contextlib.suppress(OSError):
            port = urlsplit(self._address_file.read_text().strip()).port
            with socket.create_connection(("127.0.0.1", port), 60) as link:
                link.sendall(request)
                with link.makefile("rb") as stream:
                    return read_message(stream) or Cut()
        return Cut()

    def handle_error(self, request, client_address):
        """Clients that give up hang up."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        while request := read_message(self.rfile):
            reply = self.server.rule(request)
            self.wfile.write(reply)
            if isinstance(reply, Cut):
                return


class Chaos:
    """A rule that spoils a share of the requests, and keeps copies to deliver late."""

    def __init__(self, proxy, seed, share, most_kept=50):
        self._proxy, self._share, self._most_kept = proxy, share, most_kept
        self._random = random.Random(seed)
        self._late = []
        # Protects the copies.
        self._lock = threading.Lock()
        self.faults = 0

    def __call__(self, request):
        chance, forward = self._random, self._proxy.forward
        if chance.random() < self._share / 3 or len(self._late) > self._most_kept:
            self.deliver(1)
        if chance.random() >= self._share:
            return forward(request)
        self.faults += 1
        fault = chance.choice(["delay", "repeat", "repeat late", "hold back", "cut"])
        if fault == "delay":
            time.sleep(chance.uniform(0, 0.02))
        elif fault == "repeat":
            threading.Thread(target=forward, args=[request], daemon=True).start()
        elif fault == "cut":
            reply = forward(request)
            return Cut(reply[: chance.randrange(max(1, len(reply)))])
        else:
            with self._lock:
                self._late.append(request)
        return Cut() if fault == "hold back" else forward(request)

    def deliver(self, count=None):
        """Send some of the copies, by default all, in a random order."""
        with self._lock:
            self._random.shuffle(self._late)
            some = self._late[:count]
            del self._late[:count]
        for request in some:
            self._proxy.forward(request)
