"""A server on loopback for hooks and webhooks, which records what it is sent."""

import base64
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SIGNING_SECRET = "whsec_" + base64.b64encode(b"a signing secret for the tests").decode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((raw, dict(self.headers)))
        answer = self.server.answer(json.loads(raw) if "json" in self.headers["Content-Type"] else raw)
        answer, headers = answer if isinstance(answer, tuple) else (answer, {})
        status, content = (answer, b"") if isinstance(answer, int) else (200, json.dumps(answer).encode())
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # its client may be killed in mid-request
            super().handle()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    """`answer` takes a request's JSON, and gives a status, a status with headers, or the JSON to answer with."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/receive"
        self.requests, self.answer = [], lambda _: {"action": "allow"}
        self._closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self.shutdown()
        self.server_close()

    def hang(self, _body):
        self._closing.wait(60)
        return 503

    @property
    def bodies(self):
        return [json.loads(raw) for raw, _ in self.requests]
