"""Imports of what other products export. The samples here are model-written, in those products' layouts."""

import io
import json
import zipfile

import pytest

from tests.support.api import Chat, ok

NOON = 1714564800  # 2024-05-01T12:00:00Z
TIME = "2024-05-01T12:00:00Z"
TEXTS = [("订单在哪里？", "In Oslo."), ("thanks", "")]


def chatgpt():
    def node(parent, role, *parts, kind="text", **fields):
        content = {"content_type": kind, "parts": list(parts)}
        return {
            "parent": parent,
            "message": {"author": {"role": role}, "content": content, "create_time": NOON, **fields},
        }

    mapping = {
        "root": {"parent": None, "message": None},
        "system": node("root", "system", ""),
        "asked": node("system", "user", {"content_type": "image_asset_pointer"}, TEXTS[0][0], kind="multimodal_text"),
        "thought": node("asked", "assistant", kind="thoughts"),
        "search": node("thought", "assistant", "search('order')", recipient="web"),
        "found": node("search", "tool", "Oslo"),
        "answer": node("found", "assistant", "In Oslo. \ue200cite\ue202turn0search1\ue201"),
        "thanks": node("answer", "user", "thanks"),
        "regenerated": node("asked", "assistant", "In Rome."),
    }
    return [{"id": "c", "title": "Order", "create_time": NOON + 0.0, "mapping": mapping, "current_node": "thanks"}]


def claude():
    def message(uuid, parent, sender, *blocks, **fields):
        return {
            "uuid": uuid,
            "parent_message_uuid": parent,
            "sender": sender,
            "content": blocks,
            "created_at": TIME,
            **fields,
        }

    messages = [
        message("1", "0", "human", text=TEXTS[0][0], files=[{"file_name": "a.png"}]),
        message("2", "1", "assistant", text="In Rome."),
        message(
            "3",
            "1",
            "assistant",
            {"type": "thinking"},
            {"type": "tool_use"},
            {"type": "tool_result"},
            {"type": "text", "text": "In Oslo."},
        ),
        message("4", "3", "human", text="thanks"),
    ]
    return [{"uuid": "c", "name": "Order", "created_at": TIME, "chat_messages": messages}]


def librechat(nested):
    def message(key, parent, is_user, text, **fields):
        ids = {"messageId": key, "parentMessageId": parent}
        return {**ids, "isCreatedByUser": is_user, "text": text, "createdAt": TIME, "user": "65f1", **fields}

    blocks = [{"type": "think"}, {"type": "tool_call"}, {"type": "tool_call"}, {"type": "text", "text": "In Oslo."}]
    asked, old = message("1", "0", True, TEXTS[0][0], files=[{}]), message("2", "1", False, "In Rome.")
    new, thanks = message("3", "1", False, "", content=blocks), message("4", "3", True, "thanks")
    tree = [asked | {"children": [old, new | {"children": [thanks]}]}]
    return {"conversationId": "c", "title": "Order", "messages": tree if nested else [asked, old, new, thanks]}


def open_webui():
    folded = "".join(
        f'<details type="{it}" done="true">\nx</details>\n' for it in ("reasoning", "tool_calls", "tool_calls")
    )
    messages = {
        "1": {"parentId": None, "role": "user", "content": TEXTS[0][0], "timestamp": NOON, "files": [{}]},
        "3": {"parentId": "1", "role": "assistant", "content": f"{folded}In Oslo.", "timestamp": NOON},
        "4": {"parentId": "3", "role": "user", "content": "thanks", "timestamp": NOON},
        "2": {"parentId": "1", "role": "assistant", "content": "In Rome.", "timestamp": NOON},
    }
    chat = {"timestamp": NOON * 1000, "history": {"messages": messages, "currentId": "4"}}
    return [{"id": "c", "title": "Order", "created_at": NOON, "chat": chat}]


def zipped(**files):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(f"export/{name}.json", content)
    return saved.getvalue()


def upload(api, content, **query):
    content = content if isinstance(content, bytes) else json.dumps(content, indent=2).encode()
    return ok(api.admin.request("POST", "admin/import", content, **{"user": "alice"} | query))


def conversations(api):
    chats = [Chat(api, session["id"]) for session in sorted(api.all("sessions"), key=lambda it: it["id"])]
    return [[(turn["message"], turn["reply"]) for turn in chat.turns()] for chat in chats]


@pytest.mark.parametrize("export", [chatgpt(), claude(), librechat(True), librechat(False), open_webui()])
def test_the_current_branch_is_imported_once_with_its_title_and_times(api, export):
    counts = {name: count for name, count in upload(api, export)["counts"].items() if count}
    left_out = {"messages_on_other_branches": 1, "tool_messages": 2, "attachments": 1, "other_parts": 1}
    assert counts == {"imported": 1, "turns": 2} | {f"{name}_left_out": count for name, count in left_out.items()}
    assert (upload(api, export)["counts"]["skipped"], conversations(api)) == (1, [TEXTS])
    [session] = api.all("sessions", q="订单")
    times = {session["created_at"], session["last_active_at"], Chat(api, session["id"]).turn(2)["created_at"]}
    assert (session["title"], times) == ("Order", {TIME})


SAVED = {
    "on one line": lambda text: json.dumps(json.loads(text)).encode(),
    "with a byte order mark and CRLF": lambda text: ("\r\n" + text.replace("\n", "\r\n")).encode("utf-8-sig"),
    "as UTF-16": lambda text: text.encode("utf-16"),
    "with its first line run on": lambda text: text.replace("[\n  {\n", "[{", 1).encode(),
    "as lines with CR": lambda text: "\r".join(map(json.dumps, json.loads(text))).encode(),
    "as lines": lambda text: "\n".join(map(json.dumps, json.loads(text))).encode(),
    "as indented objects": lambda text: "\n".join(json.dumps(it, indent=1) for it in json.loads(text)).encode(),
    "in a zip": lambda text: zipped(user="{}", conversations=text),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_gives_the_same_however_it_was_saved(lite, tmp_path, saved):
    text = json.dumps(chatgpt() + claude(), indent=2, ensure_ascii=False)
    (file := tmp_path / "export").write_bytes(SAVED[saved](text))
    result = lite.run("archive", "import", file, "--user", "alice")
    assert (result.exit_code, conversations(lite.start())) == (0, [TEXTS] * 2), result.output
    assert "messages on other branches left out 2" in result.stdout


def test_sharegpt_may_open_with_a_greeting_repeat_a_role_and_end_with_thanks(lite, model):
    said = [("gpt", "Welcome!"), ("human", "a"), ("human", "b"), ("gpt", "c"), ("gpt", "d"), ("human", "thanks")]
    upload(api := lite.start(), [{"id": "x", "conversations": [{"from": who, "value": text} for who, text in said]}])
    assert conversations(api) == [[("", "Welcome!"), ("a", ""), ("b", "c\n\nd"), ("thanks", "")]]
    Chat(api, api.all("sessions")[0]["id"]).say("next")
    assert model.said[1:] == ["Welcome!", "a\n\nb", "c\n\nd", "thanks\n\nnext"]


@pytest.mark.parametrize(
    "layout", [list, lambda it: {"messages": it}, lambda it: "\n".join(map(json.dumps, it)).encode()]
)
def test_langchains_messages_keep_their_tool_calls(lite, model, layout):
    messages = [
        {"type": "system", "data": {"content": "Help."}},
        {"type": "human", "data": {"content": "Weather?"}},
        {"type": "ai", "data": {"content": "", "tool_calls": [{"name": "weather", "args": {"a": 1}, "id": "1"}]}},
        {"type": "tool", "data": {"content": "sunny", "tool_call_id": "1"}},
        {"type": "ai", "data": {"content": "Sunny."}},
    ]
    api = lite.start()
    assert upload(api, layout(messages))["counts"]["system_messages_left_out"] == 1
    Chat(api, api.all("sessions")[0]["id"]).say("next")
    assert model.said == ["Weather?", None, "sunny", "Sunny.", "next"]


def test_a_list_of_messages_keeps_its_own_user_title_and_times(lite):
    messages = [
        {"role": "user", "content": "a", "timestamp": "2024-05-01T20:00:00+08:00"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    upload(api := lite.start(), {"user": "bob", "title": "Mine", "created_at": NOON - 60, "messages": messages})
    [session] = api.admin.all("admin/sessions")
    assert [session[name] for name in ("user", "title", "created_at")] == ["bob", "Mine", "2024-05-01T11:59:00Z"]
    assert [turn["created_at"] for turn in api.admin.all("admin/turns")] == [TIME] * 2


def test_an_exports_odd_characters_and_empty_chats_stop_nothing(lite):
    [export] = claude()
    export["chat_messages"][0]["text"] = "half \ud83d中\ude00 a pair\x00"
    export["unused"] = [float("nan"), 2**64]
    answer = upload(api := lite.start(), [export, export | {"uuid": "empty", "chat_messages": []}])
    assert (answer["problems"], answer["counts"]["skipped"]) == ([], 1)
    assert conversations(api)[0][0][0] == "half \ufffd中\ufffd a pair\ufffd"


@pytest.mark.parametrize(
    ("content", "imported", "problem"),
    [
        (json.dumps(claude() * 2, indent=1).encode()[:-50], 1, "item 2: it is not valid JSON"),
        (json.dumps([{"a": 1}, *claude()]).encode(), 1, "item 1: it is neither"),
        (json.dumps(claude(), ensure_ascii=False).encode("gbk"), 0, "save the file as UTF-8"),
        (json.dumps(claude()).encode("utf-16")[:-1], 1, "UTF-16"),
        (json.dumps({"messages": [{"role": "user", "content": "a", "timestamp": "May"}]}).encode(), 0, "1: timestamp"),
        (zipped(user="{}"), 0, "no conversations.json"),
        (zipped(conversations=json.dumps(claude()))[:-30], 0, "damaged"),
        (zipped(conversations=" " * 2**25), 0, "unpacks to more"),
        (b"[[" + b"[]," * 400_000 + b"[]]]", 0, "more than 300000 JSON values"),
        (b"[" * 5000 + b"]" * 5000, 0, "nested too deeply"),
    ],
    ids=range(10),
)
def test_a_fault_is_named_by_its_place(lite, content, imported, problem):
    answer = upload(lite.start(), content)
    assert (answer["counts"]["imported"], [problem in it for it in answer["problems"]]) == (imported, [True]), answer


def test_a_large_array_is_imported_as_it_is_read_and_shows_progress(lite):
    class Watched(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > len(content) // 2:
                stored_at_half.append(lite.sql("SELECT count(*) FROM sessions")[0][0])
            return super().read(size)

    content = json.dumps([claude()[0] | {"uuid": str(n), "unused": "x" * 5000} for n in range(100)]).encode()
    stored_at_half, _ = [], lite.start()
    result = lite.run("archive", "import", "-", "--user", "alice", input=Watched(content))
    first = next(filter(None, stored_at_half))  # an earlier pass looks only at whose chats they are
    assert (30 < first < 70, "100 conversations read" in result.stderr) == (True, True)


def test_loose_messages_are_joined_by_their_user_and_session_and_only_if_all_can_be_read(lite):
    said = [
        ("alice", 1, "user", "a"),
        ("bob", 1, "user", "b"),
        ("alice", 1, "assistant", "c"),
        ("alice", 2, "user", "d"),
    ]
    lines = [json.dumps(dict(zip(("user", "session_id", "role", "content"), it, strict=True))) for it in said]
    api = lite.start()
    assert upload(api, "\n".join([*lines[:2], '{"role": ', *lines[2:]]).encode())["counts"]["imported"] == 0
    assert upload(api, f"[{','.join(lines)}".encode()[:-9])["counts"]["imported"] == 0
    assert upload(api, "\n".join(lines).encode())["counts"]["imported"] == 3
    assert conversations(api) == [[("a", "c")], [("d", "")]]


def test_long_lines_of_arrays_and_a_handwritten_object_are_each_a_conversation(lite):
    line = json.dumps([{"role": "user", "content": "x" * 90_000}, {"role": "assistant", "content": "y"}])
    by_hand = '{"messages": [\n  {"role": "user", "content": "a"},\n  {"role": "assistant", "content": "b"}\n]}'
    upload(api := lite.start(), f"{line}\n{line}\n{by_hand}".encode())
    assert conversations(api) == [[("x" * 90_000, "y")]] * 2 + [[("a", "b")]]


def test_the_same_words_on_another_day_are_another_conversation(lite):
    api, messages = lite.start(), [{"role": "user", "content": "hi"}]
    months = [{"created_at": f"2024-0{month}-01T00:00:00Z", "messages": messages} for month in (1, 2, 2)]
    assert [upload(api, month)["counts"]["imported"] for month in months] == [1, 1, 0]


OWNED = {
    "Open WebUI": lambda owner, text: {
        "id": text,
        "user_id": owner,
        "chat": {"messages": [{"role": "user", "content": text}]},
    },
    "a list": lambda owner, text: {"user_id": owner, "messages": [{"role": "user", "content": text}]},
    "camel case": lambda owner, text: {"userId": owner, "messages": [{"role": "user", "content": text}]},
    "a name": lambda owner, text: {"username": owner, "messages": [{"role": "user", "content": text}]},
    "metadata": lambda owner, text: {"metadata": {"user_id": owner}, "messages": [{"role": "user", "content": text}]},
    "in each message": lambda owner, text: {"messages": [{"user_id": owner, "role": "user", "content": text}]},
    "in a bare list": lambda owner, text: [{"user_id": owner, "role": "user", "content": text}],
    "Claude": lambda owner, text: {
        "uuid": text,
        "account": {"uuid": owner},
        "chat_messages": [{"sender": "human", "text": text}],
    },
    "LibreChat": lambda owner, text: {
        "conversationId": text,
        "user": owner,
        "messages": [{"isCreatedByUser": True, "text": text}],
    },
}


@pytest.mark.parametrize("product", OWNED)
def test_the_chats_of_several_users_never_become_one_users(lite, product):
    api = lite.start()

    def owners_after(owners, *options):
        file = json.dumps([OWNED[product](owner, f"chat {n} of {owner}") for n, owner in enumerate(owners)])
        result = lite.run("archive", "import", "-", *options, input=file)
        return result, [it["user"] for it in api.admin.all("admin/sessions", order="asc")]

    result, users = owners_after(["uid-ann", "uid-ann", "uid-bob"], "--user", "carol")
    assert (result.exit_code, "several users" in result.stderr, users) == (1, True, [])
    result, users = owners_after(["uid-carol"] * 2)
    assert (result.exit_code, "name one" in result.stderr, users) == (1, True, [])
    assert owners_after(["uid-ann", "uid-bob"])[1] == ["uid-ann", "uid-bob"]
    assert owners_after(["uid-carol"] * 2, "--user", "carol")[1] == ["uid-ann", "uid-bob", "carol", "carol"]


def test_users_are_told_apart_in_a_pipe_and_after_a_line_of_our_own_too(lite):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    (api := lite.start()).session().say("hi")
    lines = [api.admin.get("admin/export").text, *(json.dumps(OWNED["a list"](it, it)) + "\n" for it in ("ann", "bob"))]
    several = lite.run("archive", "import", "-", "--user", "carol", input=Pipe("".join(lines).encode()))
    one = lite.run("archive", "import", "-", input=Pipe(lines[1].encode()))
    assert ("several users" in several.stderr, "name one" in one.stderr) == (True, True)
    assert len(api.admin.all("admin/sessions")) == 1


def only_turns(api, export):
    assert upload(api, export)["problems"] == []
    [session] = api.all("sessions")
    return [(it["message"], it["reply"]) for it in Chat(api, session["id"]).turns()]


def test_chatgpts_markers_leave_their_words_and_its_canvas_is_kept(lite):
    export, marked = chatgpt(), "\ue200{}\ue202{}\ue201".format
    nodes = export[0]["mapping"]
    nodes["search"]["message"] |= {"recipient": "canmore.create_textdoc"}
    nodes["search"]["message"]["content"]["parts"] = [json.dumps({"name": "a", "content": "An essay."})]
    place, link = marked("entity", '["city","Porto","Portugal"]'), marked("url", "the map\ue202https://example.com")
    nodes["answer"]["message"]["content"]["parts"] = [f"Visit {place}; see {link}. {marked('image_group', '{}')}"]
    assert only_turns(lite.start(), export)[0][1] == "An essay.\n\nVisit Porto; see [the map](https://example.com)."


def test_claudes_pasted_text_and_artifacts_are_kept_at_any_length(lite):
    letter, essay = "Dear Sir. " * 100, {"type": "tool_use", "name": "artifacts", "input": {"content": "An essay."}}
    messages = [
        {"sender": "human", "text": "", "attachments": [{"file_name": "paste.txt", "extracted_content": letter}]},
        {"sender": "assistant", "content": [{"type": "text", "text": "Here:"}, essay]},
    ]
    turns = only_turns(lite.start(limits={"message_chars": 500}), [{"uuid": "c", "chat_messages": messages}])
    assert turns == [(f"[Attached: paste.txt]\n{letter}", "Here:\n\nAn essay.")]


def test_deepseeks_export_is_imported(lite):
    def node(parent, *fragments):
        listed = [{"type": kind, "content": text} for kind, text in fragments]
        return {"parent": parent, "message": {"inserted_at": "2025-02-01T20:00:00.5+08:00", "fragments": listed}}

    mapping = {"root": {"parent": None, "message": None}, "1": node("root", ("REQUEST", "你好"))}
    mapping |= {"2": node("1", ("RESPONSE", "旧的")), "3": node("1", ("THINK", "嗯"), ("RESPONSE", "您好！"))}
    assert only_turns(lite.start(), [{"id": "d", "title": "问候", "mapping": mapping}]) == [("你好", "您好！")]


def zip_of(name, content=b"x"):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (zip_of("User Online Activity/Conversations_ab12-chatgpt-0001.zip"), "Conversations_ab12-chatgpt-0001.zip"),
        (zip_of("Takeout/My Activity/Gemini Apps/MyActivity.json"), "Google Takeout"),
        (zip_of("a.png", bytes(70_000)), "upload only its conversations.json"),
        (json.dumps([{"header": "Gemini Apps", "title": "Prompted hi", "time": TIME}]).encode(), "Gemini's prompts"),
        (json.dumps({"data_files": [{"export_url": "https://example.com/1"}]}).encode(), "Claude's manifest"),
    ],
    ids=["inner zip", "takeout", "too large", "gemini", "manifest"],
)
def test_a_file_that_is_not_the_conversations_is_told_apart(lite, content, advice):
    api = lite.start(limits={"request_bytes": 2**16})
    assert advice in api.admin.request("POST", "admin/import", content, user="alice").text
