"""An HTTP proxy on loopback that passes each request on, and can lose its answer."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

_OWN_HEADERS = {"connection", "content-length", "host", "transfer-encoding"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        proxy, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _OWN_HEADERS}
        proxy.requests.append(self.path)
        self.close_connection = True
        with suppress(httpx.TransportError):
            answer = proxy.choose_target().post(self.path, content=body, headers=headers)
            if not proxy.loses(answer):
                self._pass_back(answer)

    def _pass_back(self, answer):
        self.send_response(answer.status_code)
        for name, value in answer.headers.items():
            if name.lower() not in _OWN_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", len(answer.content))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(answer.content)

    def handle(self):
        with suppress(ConnectionError):  # its client may have timed out
            super().handle()

    def log_message(self, *_):
        pass


class LossyProxy(ThreadingHTTPServer):
    """`choose_target` gives the httpx client for each request. The next `answers_to_lose` answers are lost."""

    def __init__(self, choose_target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.choose_target, self.answers_to_lose, self.requests = choose_target, 0, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def loses(self, _answer):
        is_lost, self.answers_to_lose = self.answers_to_lose > 0, max(0, self.answers_to_lose - 1)
        return is_lost

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
