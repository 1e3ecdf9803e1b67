"""A server of HTTP tools on loopback, which records every call that reaches it."""

import json
import threading
import time
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}


class Hold:
    def __init__(self):
        self.reached, self._released = threading.Event(), threading.Event()

    def wait(self):
        self.reached.set()
        self._released.wait(60)

    def release(self):
        self._released.set()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        shop, raw = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        shop.last_request = (raw, dict(self.headers))
        shop.calls.append(call := json.loads(raw))
        if hold := shop.holds.get(call["name"]):
            hold.wait()
        time.sleep(shop.delay_seconds)
        if shop.hangs_up:
            self.close_connection = True
            return
        usual = (200, "application/json", json.dumps({"did": call["name"], **call["arguments"]}).encode())
        status, media_type, content = shop.answers.popleft() if shop.answers else usual
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError, json.JSONDecodeError):  # its client may be killed in mid-request
            super().handle()

    def log_message(self, *_):
        pass


class Shop(ThreadingHTTPServer):
    """`look_up` is idempotent, `refund` is not, and `pay` also needs the user's approval."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls, self.holds, self.answers = [], {}, deque()
        self.delay_seconds, self.hangs_up = 0, False
        tool = {"url": f"http://127.0.0.1:{self.server_port}/tools", "parameters": ORDER, "description": "For orders."}
        self.tools = {"look_up": tool | {"idempotent": True}, "refund": tool, "pay": tool | {"approval": "user"}}
        self.settings = {"tools": self.tools, "profiles": {"default": {"tools": list(self.tools)}}}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for hold in self.holds.values():
            hold.release()
        self.shutdown()
        self.server_close()

    def hold(self, name):
        """Calls of this tool get no answer until they are released."""
        self.holds[name] = hold = Hold()
        return hold

    @property
    def names(self):
        return [call["name"] for call in self.calls]
