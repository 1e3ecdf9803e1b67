from xml.etree import ElementTree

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


def test_a_text_that_would_expand_hugely_is_left_out_and_the_others_are_rendered(render, monkeypatch):
    monkeypatch.setattr("chatsvc.web.pages.markdown.REQUEST_SECONDS", 60)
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


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**注意：**请先备份。", "<strong>注意：</strong>请先备份。"),
        ("见**“设置”**一节，*（可选）*。", "见<strong>“设置”</strong>一节，<em>（可选）</em>。"),
        ("2*3*4 = 24, a*b*(c+d), 2**3**2", "2*3*4 = 24, a*b*(c+d), 2**3**2"),
        ("x**2 + y**2, 体积=长*宽*高，5个*3元*2天", "x**2 + y**2, 体积=长*宽*高，5个*3元*2天"),
        ("**Step 1**(optional)，*重点*内容", "<strong>Step 1</strong>(optional)，<em>重点</em>内容"),
        ("*so*, un**believ**able, **2*3**", "<em>so</em>, un<strong>believ</strong>able, <strong>2*3</strong>"),
        ("$5 or $6, 5$/kg or 6$, $5-$6, $5，或者6$", "$5 or $6, 5$/kg or 6$, $5-$6, $5，或者6$"),
        ("Pay $5/month or $50/year ($), ${A}/${B}", "Pay $5/month or $50/year ($), ${A}/${B}"),
        ("Price ($) and tax ($), https://müller.de", "Price ($) and tax ($), https://müller.de"),
        ("a<br>b `<br>`", "a<br>\nb <code>&lt;br&gt;</code>"),
        ("See \\[1\\] and `$x$`", "See [1] and <code>$x$</code>"),
        ("$\\frac{1}{$", "<code>$\\frac{1}{$</code>"),
        ("$\\def\\a{\\a\\a}\\a$", "<code>$\\def\\a{\\a\\a}\\a$</code>"),
    ],
)
def test_stars_and_dollars_are_read_as_they_were_meant(render, text, html):
    assert html_of(render(text)) == [f"<p>{html}</p>\n"]


@pytest.mark.parametrize(
    ("text", "display"),
    [
        ("\\(x^2\\)", "inline"),
        ("设$x^2$为", "inline"),
        ("$$x^2$$", "block"),
        ("So:\n\\[\nx^2\n- y\n=\nz\n\\]", "block"),
    ],
)
def test_a_formula_is_typeset(render, text, display):
    [html] = html_of(render(text))
    assert f'<math display="{display}"><mrow><msup><mi>x</mi><mn>2</mn></msup>' in html


@pytest.mark.parametrize(
    "text",
    [
        "$\\text{<img src=x onerror=alert(1)>}$",
        "$\\text{&lt;img src=x&gt;}$",
        "$\\href{javascript:alert(1)}{x}$",
        '$\\style{position:fixed}{x} \\class{" onload="alert(1)}{y}$',
        '```html" onload="alert(1)\n<img src=x>\n```',
        "```html\n<img src=x onerror=alert(1)>\n```",
    ],
)
def test_formulas_and_code_bring_no_markup_of_their_own(render, text):
    [html] = html_of(render(text))
    elements = list(ElementTree.fromstring(f"<div>{html}</div>").iter())
    assert {it.tag for it in elements} <= {"div", "p", "pre", "code", "span", "math", "mrow", "mi", "mtext"}
    assert {name for it in elements for name in it.attrib} <= {"class", "display"}


def test_code_is_highlighted_unless_its_language_is_unknown_or_it_is_long(render):
    known, unknown, long = html_of(render("```PY\nif 1\n```", "```xyz\nif 1\n```", "```py\n" + "if 1\n" * 5000))
    assert '<span class="code-keyword">if</span> <span class="code-number">1</span>' in known
    assert "<span" not in unknown + long


def test_what_would_hold_up_the_worker_stays_as_it_was_written(render):
    nested, spaced = html_of(render("$$\\sideset{_a}{_b}{\\sideset{_a}{_b}{x}}$$", "```c\nint a" + "\n*" * 300 + "1"))
    assert "<math" not in nested
    assert "<span" not in spaced


def test_escaped_brackets_are_a_formula_only_if_they_look_like_one(render):
    assert ["<math" in it for it in html_of(render("\\[1, 2\\]", "\\[ 2x \\]"))] == [False, True]


@pytest.mark.parametrize(
    ("tex", "rows"),
    [
        (r"x = 1 \\ 2y = 3", ["x=1", "2y=3"]),
        (r"\begin{aligned} x &= 1 \\[2pt] 2y &\not= 3 \end{aligned}", ["x=1", "2y≠3"]),
        (r"\begin{gathered} \mathbf{v} \\ \mathbb{RN} \end{gathered}", ["𝐯", "ℝℕ"]),
    ],
)
def test_a_formulas_rows_stay_apart(render, tex, rows):
    [html] = html_of(render(f"$${tex}$$"))
    assert ["".join(it.itertext()) for it in ElementTree.fromstring(html).iter("mtr")] == rows


@pytest.mark.parametrize(
    "tex",
    [
        r"a \not< b",
        r"\unknown x",
        r"\binom52",
        r"\frac x23",
        r"\sqrt23",
        r"1\kern3em 2",
        "a & b",
        "5% + 3",
        r"\begin{CD} 1 \\ 2 \end{CD}",
        r"\begin{cases} 1 \end{cases} \\ 2",
    ],
)
def test_a_formula_that_would_be_typeset_wrongly_is_shown_as_written(render, tex):
    [html] = html_of(render(f"$${tex}$$"))
    assert ElementTree.fromstring(html).findtext("code") == f"$${tex}$$"


def test_functions_bars_in_cells_and_bare_addresses(render):
    sine, table, links = html_of(
        render(
            r"$\sin x \cos y$",
            "| a | b |\n|-|-|\n| $|x|$ | `$|y|$` |",
            "(https://a.example/b_c_(d)). 见https://b.example。",
        )
    )
    assert sine.count("<mspace") == 3
    assert ["".join(it.itertext()) for it in ElementTree.fromstring(table).iter("td")] == ["|x|", "$|y|$"]
    assert [it.get("href") for it in ElementTree.fromstring(links).iter("a")] == [
        "https://a.example/b_c_(d)",
        "https://b.example",
    ]


def test_dollar_signs_do_not_join_cells_nor_a_wide_space_numbers(render):
    table, spaced = html_of(render("| Price ($) | Tax ($) |\n|-|-|\n| $5/kg | US$ |", r"$x=1\hspace{3cm}2$"))
    assert [it.text for it in ElementTree.fromstring(table).iter() if it.tag in ("th", "td")] == [
        "Price ($)",
        "Tax ($)",
        "$5/kg",
        "US$",
    ]
    assert '<mspace width="1em">' in spaced


def test_the_time_limit_counts_the_whole_request(render, monkeypatch):
    table = "|a" * 9 + "|\n" + "|-" * 9 + "|\n" + "|b|\n" * 9
    assert ok(render(table))["items"][0]
    monkeypatch.setattr("chatsvc.web.pages.markdown.REQUEST_SECONDS", 0.001)
    monkeypatch.setattr("chatsvc.web.pages.markdown.SECONDS_PER_CHAR", 0)
    assert ok(render(*[table] * 200))["items"][-1] is None
