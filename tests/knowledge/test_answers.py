"""What a turn is given from a collection, and what it cites."""

import json

import pytest

from tests.support.api import of_type, ok, read_events
from tests.support.model import ScriptedModel, calls, says


def given(turn):
    return [it["id"] for it in of_type(turn, "source")]


def put(api, document_id, text, name="help", **fields):
    return ok(api.admin.request("PUT", f"admin/knowledge/{name}/documents/{document_id}", {"text": text, **fields}))


def test_a_message_brings_its_articles_and_the_reply_cites_one(desk, model):
    model.script(says("Within 14 days [returns/phones.md]."))
    turn = desk.session().say("How do I return a phone?")
    first, *others = of_type(turn, "source")
    assert (first["id"], first["title"], first["cited"]) == ("returns/phones.md", "Returning a phone", True)
    assert not any(it["cited"] for it in others)
    assert ("within 14 days" in model.said[0], "cite it as [returns/phones.md]" in model.said[0]) == (True, True)
    assert "password" not in model.said[0]


@pytest.mark.parametrize(
    ("messages", "best"),
    [
        (["Can I return a phone?", "and for laptops?"], "returns/laptops.md"),
        (["Can I return a phone?", "What about laptops?"], "returns/laptops.md"),
        (["Can I return a phone?", "And how do I reset my password?"], "password.md"),
        (["Can I return a phone?", "laptops?"], "returns/laptops.md"),
        (["Can I return a laptop?", "How long do I have?"], "returns/laptops.md"),
        (["怎么开发票？"], "发票.md"),
        (["手机保修多久？", "那电脑呢？"], "电脑保修.md"),
    ],
)
def test_the_search_reads_a_message_with_those_before_it(desk, messages, best):
    chat = desk.session()
    assert given([chat.say(it) for it in messages][-1])[0] == best


def test_a_message_with_nothing_to_look_for_brings_no_articles(desk):
    chat = desk.session()
    chat.say("Can I return a phone?")
    assert [given(chat.say(it)) for it in ("Thanks!", "好的", "I like giraffes.")] == [[], [], []]


def test_a_part_of_a_document_comes_with_its_headings_and_its_tables_header(desk, model):
    put(desk, "stock.csv", "name,price\n" + "\n".join(f"item{n},{n}" for n in range(400)))
    rows = "\n".join(f"| town{n} | {n} |" for n in range(300))
    put(desk, "post.md", f"## Spain\nNone.\n## France\n### Express\n| Town | Days |\n| --- | --- |\n{rows}")
    for message, context in [
        ("item350", "name,price\nitem"),
        ("town250", "## France\n### Express\n| Town | Days |\n| t"),
    ]:
        desk.session().say(message)
        assert context in model.said[0]


def test_code_cites_nothing_and_any_id_can_be_cited(desk, model):
    for name in ("coupon[1], old.md", "coupon(1), old.md", "1"):
        put(desk, name, "A coupon lasts a year.")
    model.script(says("See `x[1]` [coupon%5B1%5D%2C old.md]."))
    cited = [it["id"] for it in of_type(desk.session().say("coupon"), "source") if it["cited"]]
    assert cited == ["coupon%5B1%5D%2C old.md"]


def test_a_resent_history_is_context_too(desk, model):
    said = [("user", "Can I return a phone?"), ("assistant", "Yes."), ("user", "and for laptops?")]
    ok(desk.post("/v1/chat/completions", model="default", messages=[{"role": r, "content": c} for r, c in said]))
    assert model.said[-1].startswith("The source [returns/laptops.md]")


def test_only_a_profiles_own_collections_are_searched(desk):
    put(desk, "salaries", "A phone allowance is paid to staff.", name="internal")
    assert "salaries" not in given(desk.session().say("phone allowance"))
    assert given(desk.session(profile="creative").say("Can I return a phone?")) == []


def test_a_past_prompt_is_rebuilt_after_its_article_has_changed_or_gone(stack, desk, model):
    chat = desk.session()
    chat.say("How do I reset my password?")
    sent = model.last["messages"]
    put(desk, "password.md", "Phone us to reset a password.")
    chat.say("How do I reset my password?")
    assert ("Phone us" in model.said[-1], "under Settings" in model.said[-1]) == (True, False)
    assert stack.run("knowledge", "remove", "help", "--yes").exit_code == 0
    assert given(chat.say("How do I reset my password?")) == []
    assert chat.prompt(1)["messages"] == sent


def test_a_continued_reply_keeps_its_citations(desk, model):
    model.script(says("See [password.md], and", finish="length"), says(" sign in."))
    chat = desk.session()
    chat.say("How do I reset my password?")
    continued = ok(desk.post(f"{chat.path}/turns/1/continue"))
    assert [(it["id"], it["cited"]) for it in of_type(continued, "source")] == [("password.md", True)]


def test_a_model_searches_for_itself(stack, desk, model):
    api = stack.start(profile={"knowledge": ["help"], "tools": ["search_knowledge"]})
    model.script(calls(("search_knowledge", {"query": "reset password"})), says("Under Settings [password.md]."))
    [source] = of_type(api.session().say("I am locked out"), "source")
    assert (source["url"], source["cited"], source["step"]) == ("https://shop.example/pw", True, 1)
    assert "Reset your password under Settings." in json.dumps(model.last["messages"])


def test_a_long_document_is_quoted_by_its_pages_and_headings(lite, model):
    api, filler = lite.start(profile={"knowledge": ["help", "more"]}), "Nothing of note is here. " * 150
    text = f"[Page 1]\n{filler}\n[Page 2]\n## Descaling\n{filler}Use vinegar.\n[Page 3]\n{filler}"
    put(api, "kettle [v2].pdf", text, url="https://shop.example/kettle.pdf")
    [source] = of_type(api.session().say("Vinegar?"), "source")
    assert (source["id"], source["page"]) == ("help/kettle %5Bv2%5D.pdf#page=2", 2)
    assert source["url"] == "https://shop.example/kettle.pdf#page=2"
    assert ("## Descaling" in model.said[0], len(model.said[0]) < 2000) == (True, True)


def test_a_document_with_a_comma_in_its_name_is_cited_without_its_page(lite, model):
    model.script(says("In a week [Returns, refunds.pdf]."))
    context = [{"id": "Returns, refunds.pdf#page=2", "text": "Seven days."}]
    [source] = of_type(lite.start(profile={"allow": ["context"]}).session().say("When?", context=context), "source")
    assert source["cited"]


def test_articles_are_found_by_meaning_and_by_words_while_the_model_fails(stack, folder):
    def vectors(body):
        rows = [
            [0.1, float("password" in it or "locked" in it), float("router" in it or "wifi" in it)]
            for it in body["input"]
        ]
        return {"data": [{"index": index, "embedding": row} for index, row in enumerate(rows)]}

    with ScriptedModel() as server:
        server.documents["/v1/embeddings"] = vectors
        settings = {
            "models": {"meaning": {"base_url": server.url, "name": "m", "retries": 0}},
            "profile": {"knowledge": ["help"], "embedding_model": "meaning", "recall": False},
        }
        api = stack.start(**settings)
        assert stack.run("knowledge", "sync", "help", folder, **settings).exit_code == 0
        put(api, "router", "Restart the router.")
        assert [given(api.session().say(it)) for it in ("I am locked out", "No wifi")] == [["password.md"], ["router"]]
        assert stack.run("knowledge", "embed", "help", **settings).stdout == "embedded 0\n"
        server.documents["/v1/embeddings"] = lambda body: (500, {})
        assert "only words" in put(api, "gifts", "We wrap gifts.")["warnings"][0]
        assert given(api.session().say("Do you wrap gifts?")) == ["gifts"]


def test_responses_carry_citations_as_annotations(desk, model):
    model.default = says(text := "Under Settings [password.md]. [other]")
    cited = {"url": "https://shop.example/pw", "title": "Passwords", "start_index": 15, "end_index": 28}
    expected, body = [{"type": "url_citation", **cited}], {"model": "default", "input": "Reset my password?"}
    [content] = ok(desk.post("/v1/responses", **body))["output"][-1]["content"]
    assert (content["text"], content["annotations"]) == (text, expected)
    events = [it.data for it in read_events(desk.post("/v1/responses", **body, stream=True))]
    assert [it["annotation"] for it in events if it["type"] == "response.output_text.annotation.added"] == expected
    assert events[-1]["response"]["output"][-1]["content"][0]["annotations"] == expected
