"""A small client for the native API."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass

import jwt

SECRET = "a secret that only the tests use, and long enough"


def token(user="alice", scope="developer", secret=SECRET, **claims):
    return jwt.encode({"sub": user, "scope": scope, "exp": time.time() + 86400} | claims, secret, "HS256")


@dataclass(frozen=True)
class Event:
    name: str | None
    id: str | None
    data: object


def read_events(response):
    assert response.status_code == 200, response.read()
    yield from parse_events(response.iter_bytes())


def parse_events(blocks):
    rest = b""
    for block in blocks:
        *whole, rest = (rest + block).split(b"\n\n")
        for text in whole:
            fields = dict(line.split(": ", 1) for line in text.decode().split("\n"))
            if "data" in fields:
                data = fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"])
                yield Event(fields.get("event"), fields.get("id"), data)


def text_of(events):
    return "".join(event.data["text"] for event in events if event.name == "delta")


def parts_of(events, parts=()):
    """The parts that a client has after these events of a stream of parts, without looking at `done`."""
    parts = list(parts)
    for event in events:
        if event.name == "start":
            parts = list(event.data["parts"])
        elif event.name == "part":
            parts[event.data["index"] : event.data["index"] + 1] = [event.data["part"]]
        elif event.name == "part_delta":
            grown = parts[event.data["index"]]
            parts[event.data["index"]] = grown | {"text": grown["text"] + event.data["text"]}
    return parts


def of_type(turn, kind):
    return [part for part in turn["parts"] if part["type"] == kind]


def states(turn):
    return [call["state"] for call in of_type(turn, "tool_call")]


def ok(response):
    assert response.is_success, response.text
    return response.json()


def complete(api, **parameters):
    """A turn on OpenAI's protocol, which takes parameters that the native one does not."""
    body = {"model": "default", "messages": [{"role": "user", "content": "Hi"}]} | parameters
    return ok(api.http.post("/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {api.token}"}))


def refusal(response):
    """The status, code and message of an error."""
    error = response.json()["error"]
    assert error["request_id"] == response.headers["X-Request-Id"]
    return response.status_code, error["code"], error["message"]


class Api:
    def __init__(self, http, bearer=None):
        self.http = http
        self.token = bearer or token()

    def signed_in(self, user, scope="", **claims):
        return Api(self.http, token(user, scope, **claims))

    @property
    def admin(self):
        return self.signed_in("root", "admin")

    def staff(self, name="agent-1"):
        return self.signed_in(name, "agent")

    def request(self, method, path, body=None, headers=None, stream=False, **params):
        """A path with no leading slash lies under /api/v1."""
        request = self.http.build_request(
            method,
            path if path.startswith("/") else f"/api/v1/{path}",
            # ASCII, so that half a surrogate pair can be sent too.
            content=body if body is None or isinstance(body, bytes) else json.dumps(body),
            headers={"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"} | (headers or {}),
            params=params or None,
        )
        return self.http.send(request, stream=stream)

    def get(self, path, **params):
        return self.request("GET", path, **params)

    def post(self, path, headers=None, /, **body):
        return self.request("POST", path, body, headers)

    def patch(self, path, /, **body):
        return self.request("PATCH", path, body)

    def delete(self, path):
        return self.request("DELETE", path)

    @contextmanager
    def events(self, method, path, body=None, headers=None):
        response = self.request(method, path, body, headers, stream=True)
        try:
            yield read_events(response)
        finally:
            response.close()

    def all(self, path, **params):
        """The items of every page."""
        page = ok(self.get(path, **params))
        items = page["items"]
        while page["next_cursor"]:
            page = ok(self.get(path, **params, cursor=page["next_cursor"]))
            items += page["items"]
        return items

    def session(self, **body):
        return Chat(self, ok(self.post("sessions", **body))["id"])

    def try_upload(self, name, content, media_type="application/octet-stream", **fields):
        headers = {"Authorization": f"Bearer {self.token}"}
        return self.http.post(
            "/api/v1/files", files={"file": (name, content, media_type)}, data=fields, headers=headers
        )

    def upload(self, name, content):
        """Returns the file's ID."""
        return ok(self.try_upload(name, content))["id"]

    def exported_sessions(self):
        """The lines of a whole export that are sessions."""
        lines = self.admin.get("admin/export").content.splitlines(keepends=True)
        return b"".join(it for it in lines if it.startswith(b'{"format":"chatsvc",'))

    def metric(self, sample):
        lines = self.admin.get("/metrics").text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(sample))


@dataclass(frozen=True)
class Chat:
    api: Api
    id: str

    @property
    def path(self):
        return f"sessions/{self.id}"

    def through(self, api):
        return Chat(api, self.id)

    def send(self, message, key=None, **options):
        return self.api.post(f"{self.path}/turns", key and {"Idempotency-Key": key}, message=message, **options)

    def say(self, message, **options):
        return ok(self.send(message, **options))

    def stream(self, message, **options):
        return self.api.events("POST", f"{self.path}/turns", {"message": message, "stream": True} | options)

    def follow(self, number, after=None):
        return self.api.events("GET", f"{self.path}/turns/{number}/events", None, after and {"Last-Event-ID": after})

    def listen(self, after=None):
        return self.api.events("GET", f"{self.path}/events", None, after and {"Last-Event-ID": after})

    def hand_over(self, **body):
        return ok(self.api.post(f"{self.path}/handover", **body))

    def set_handler(self, handler, by="agent-1", **body):
        return self.api.staff(by).patch(f"admin/{self.path}", handler=handler, **body)

    def staff_says(self, text, by="agent-1", key=None, **body):
        return self.api.staff(by).post(
            f"admin/{self.path}/messages", key and {"Idempotency-Key": key}, text=text, **body
        )

    def staff_decides(self, turn, approved=True, by="agent-1", key=None, **fields):
        """Answers the calls of `turn` that need staff, or all of them if none does."""
        made = of_type(turn, "tool_call")
        asked = [call for call in made if call.get("approver") == "agent"] or made
        approvals = [{"id": it["id"], "approved": approved, **fields} for it in asked]
        path = f"admin/{self.path}/turns/{turn['number']}/resume"
        return self.api.staff(by).post(path, {"Idempotency-Key": key} if key else None, approvals=approvals)

    def add(self, *turns):
        """Imports turns, each a message and a reply."""
        for first in range(0, len(turns), 1000):
            batch = [{"message": message, "reply": reply} for message, reply in turns[first : first + 1000]]
            ok(self.api.post(f"{self.path}/import", turns=batch))
        return self

    def read(self):
        return ok(self.api.get(self.path))

    def turns(self):
        return self.api.all(f"{self.path}/turns", limit=200)

    def turn(self, number):
        return ok(self.api.get(f"{self.path}/turns/{number}"))

    def preview(self, message):
        return ok(self.api.post(f"{self.path}/preview", message=message))

    def prompt(self, number):
        return ok(self.api.get(f"{self.path}/turns/{number}/prompt"))

    def cancel(self, number):
        return ok(self.api.post(f"{self.path}/turns/{number}/cancel"))

    def resume(self, number, key=None, **body):
        return self.api.post(f"{self.path}/turns/{number}/resume", key and {"Idempotency-Key": key}, **body)

    def decide(self, turn, approved=True, key=None, **fields):
        """Answers every call of `turn` that awaits approval."""
        waiting = [call for call in of_type(turn, "tool_call") if call["state"] == "awaiting_approval"]
        return self.resume(
            turn["number"], key, approvals=[{"id": it["id"], "approved": approved, **fields} for it in waiting]
        )

    def select(self, number):
        return self.api.post(f"{self.path}/turns/{number}/select")

    def rate(self, number, rating, comment=None):
        body = {"rating": rating, "comment": comment}
        return self.api.request("PUT", f"{self.path}/turns/{number}/feedback", body)
