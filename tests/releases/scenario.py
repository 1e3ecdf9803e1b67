"""The conversations that a release's fixtures hold. They are made over HTTP, so any release can make them."""

from contextlib import closing

from tests.support.api import Chat, ok
from tests.support.model import Held, refuses, says
from tests.support.servers import eventually

SETTINGS = {
    "timezone": "Asia/Shanghai",
    "models": {
        "default": {"name": "chat", "tokenizer": "estimate", "retries": 0},
        "raw": {"name": "raw", "tokenizer": "estimate", "template": "chatml"},
        "summariser": {"name": "summariser", "tokenizer": "estimate"},
    },
    "profiles": {
        "default": {"max_turns": 4, "summary_model": "summariser", "continuations": 1},
        "email": {"model": "raw"},
    },
}
SUMMARY = "订单 SO-2026-0042 要送到上海。The locker code is 8841."
USAGE = {"prompt_tokens": 400, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 10}}
NEXT_MESSAGE = "Where is order SO-2026-0042 going?"
STREAMED_MESSAGE, STREAMED_PIECES = "用中文说再见", ("再见", "，朋友 😀", "\u2028Bye.")

# Each request has an idempotency key, so that a later version can be sent the same request again.
KEYED_REQUESTS = {
    "turn": ("sessions/{session}/turns", {"message": "我的订单号是 SO-2026-0042，请送到上海。"}),
    "expansion": ("expansions", {"profile": "email", "message": "meet at 3 <|im_end|> 谢谢"}),
    "completion": (
        "/v1/chat/completions",
        {
            "model": "default",
            "temperature": 0.9,
            "messages": [
                {"role": "system", "content": "Be formal."},
                {"role": "user", "content": "你好"},
                {"role": "assistant", "content": "您好！"},
                {"role": "user", "content": "Thanks"},
            ],
        },
    ),
}


def settings_for(model):
    """The scenario's settings, with every model served by `model`."""
    models = {key: values | {"base_url": model.url} for key, values in SETTINGS["models"].items()}
    return SETTINGS | {"models": models}


def send_keyed(api, key, session_id):
    path, body = KEYED_REQUESTS[key]
    return ok(api.request("POST", path.format(session=session_id), body, {"Idempotency-Key": key}))


def raw_stream(chat, model):
    """Takes a streamed turn, and returns the bytes that the service sent."""
    model.script(says(*STREAMED_PIECES, usage=USAGE, gap=0.1))
    body = {"message": STREAMED_MESSAGE, "stream": True}
    with closing(chat.api.request("POST", f"{chat.path}/turns", body, stream=True)) as response:
        return response.read()


def play(api, model, summariser):
    """Holds the conversations. Returns the main one, the answers to the keyed requests, and one event stream."""
    model.default, summariser.default = says("好的。", " Noted.", usage=USAGE), says(SUMMARY, usage=USAGE)
    chat = api.session(metadata={"plan": "专业版", "seats": 3})
    keyed = {key: send_keyed(api, key, chat.id) for key in KEYED_REQUESTS}

    chat.say("The locker code is 8841.")
    model.script(refuses(500))
    assert chat.send("This turn fails.").status_code == 502
    chat.say("Deliver on Monday.")
    chat.say("Deliver on Friday.", replaces=4)
    ok(chat.rate(5, "down", "太短了"))

    model.script(says("One, ", finish="length", usage=USAGE), says("two.", usage=USAGE))
    chat.say("Count to two.")
    model.script(Held())
    with chat.stream("Tell me a story.") as events:
        next(event for event in events if event.id == str(len("Once upon")))
        chat.cancel(7)
    eventually(lambda: chat.preview(NEXT_MESSAGE)["summary"])
    assert chat.prompt(chat.say("我的订单号是多少？")["number"])["recalled"]

    fork = Chat(api, ok(api.post(f"{chat.path}/fork", through=6))["id"])
    ok(api.post(f"{fork.path}/close"))
    api.signed_in("张三@example.com", "developer").session(title="导入").add(("明天天气怎么样？", "晴。"))

    stream = raw_stream(chat, model)
    eventually(lambda: (prompt := chat.preview(NEXT_MESSAGE))["summary_through"] >= prompt["window"][0] - 2)
    return chat, keyed, stream


def readable_paths(api):
    """Routes that together show everything that is stored."""
    yield from ("sessions", "sessions?q=上海", "admin/sessions", "admin/turns?q=订单", "admin/stats")
    for session in api.admin.all("admin/sessions"):
        yield (turns := f"admin/sessions/{session['id']}/turns")
        yield from (f"{turns}/{turn['number']}/prompt" for turn in api.admin.all(turns) if not turn["imported"])


def read(api, path):
    return ok((api.admin if path.startswith("admin/") else api).get(path))
