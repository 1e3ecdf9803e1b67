import pytest

from tests.support.api import ok, refusal


@pytest.fixture
def render(lite):
    api = lite.start().signed_in("bob")
    return lambda *texts: api.post("markdown", texts=texts)


def html_of(response):
    return ["".join(block["html"] for block in blocks) for blocks in ok(response)["items"]]


def test_each_block_comes_with_its_first_line(render):
    [blocks] = ok(render("# 标题\r\n\r\n- a\n- b\n\n```\nx\n\ny"))["items"]
    assert [(it["line"], it["html"][:4]) for it in blocks] == [(0, "<h1>"), (2, "<ul>"), (5, "<pre")]


def test_tables_are_aligned_without_a_style_attribute_and_links_open_apart(render):
    table, link, empty = html_of(render("|a|\n|-:|\n|1|", "[ok](https://example.com)", ""))
    assert '<td class="align-right">1</td>' in table
    assert link == '<p><a href="https://example.com" target="_blank" rel="noopener noreferrer">ok</a></p>\n'
    assert empty == ""


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "<img src=x onerror=alert(1)>",
        "[a](javascript:alert(1))",
        "[a](&#106;avascript:alert(1))",
        "<javascript:alert(1)>",
        "[a][b]\n\n[b]: data:text/html,x",
        "[a](//example.com)",
        "![a](data:image/png;base64,AA)",
    ],
)
def test_markup_and_unsafe_links_stay_text(render, text):
    [html] = html_of(render(text))
    assert "<" not in html.replace("<p>", "").replace("</p>", "")


def test_a_text_that_would_expand_hugely_is_left_out_and_the_others_are_rendered(render):
    sparse_table = "|" + "a|" * 200 + "\n|" + "-|" * 200 + "\n" + "x|\n" * 200
    reused_link = f"[a]: https://example.com/{'x' * 5000}\n\n" + "[a] " * 1000
    wide_table = "|a" * 3000 + "\n" + "|-" * 3000
    assert ok(render(sparse_table, wide_table, reused_link, "*a*"))["items"] == [
        None,
        None,
        None,
        [{"line": 0, "html": "<p><em>a</em></p>\n"}],
    ]


def test_too_much_text_is_refused(render):
    assert refusal(render("a" * 100_001, "a" * 100_000))[:2] == (413, "message_too_long")
    assert refusal(render(*[""] * 201))[:2] == (422, "invalid_request")
