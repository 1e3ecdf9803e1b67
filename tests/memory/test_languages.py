"""Search and recall find the same words, in any language and with no setting."""

from tests.support.small_talk import FILLER

# What was said, and what finds it.
FOUND = [
    ("Merci de confirmer ma réservation.", "reservation"),
    ("Yarın İzmir'e gidiyorum.", "izmir"),
    ("وصل الطَّلَب اليوم", "الطلب"),
    ("Я уже оплатил доставку.", "доставка"),
    ("請幫我開發票", "发票"),
    ("我想申请退货", "退貨"),
    ("Your ticket is KT20310077.", "20310077"),
    ("请问iPhone15的价格", "iphone"),
    ("Call me on +86 138-0013-8000.", "13800138000"),
    ("Her number is 02079460958.", "020 7946 0958"),
    ("Mon portable: +33 6 12 34 56 78.", "33612345678"),
    ("Ring +61 2 9374 4000.", "61293744000"),
    ("手机+8613912345678", "13912345678"),
    ("Wir haben die beiden Häuser gestern schon besichtigt und sind sehr zufrieden.", "Haus"),
    ("Ayer compramos dos canciones nuevas para la fiesta de mi hermana.", "canción"),
    ("東京のホテルを予約しました", "ホテル"),
    ("เราจะไปกรุงเทพพรุ่งนี้", "กรุงเทพ"),
]


def test_each_is_found_by_a_search_and_by_recall(stack):
    api = stack.start(profile={"max_turns": 4})
    chat = api.session().add(*[(said, "ok") for said, _ in FOUND], *FILLER)
    for said, asked in FOUND:
        assert [turn["message"] for turn in api.admin.all("admin/turns", q=asked)] == [said], asked
        assert [session["id"] for session in api.all("sessions", q=asked)] == [chat.id], asked
        assert said in [passage["text"] for passage in chat.preview(asked)["passages"]], asked


def test_a_code_is_not_stemmed_and_its_parts_must_stand_together(api):
    api.session(title="t").add(("XA4B9E", "SO-2026-0077, invoice INV-2026-0078"), ("Version 1.5 of Kubernetes", "ok"))
    for asked, count in {"XA4B9S": 0, "SO-2026-0078": 0, "15": 0, "xa4b9e": 1, "2026-0078": 1, "Kube": 1}.items():
        assert (len(api.all("sessions", q=asked)), len(api.admin.all("admin/turns", q=asked))) == (count, count), asked


def test_the_dots_of_a_decimal_or_an_address_matter(lite):
    api = lite.start()
    api.session(title="t").add(("Host 192.168.10.111 owes 12345.67", "ok"))
    for asked, count in {
        "192.168.101.11": 0,
        "1234567": 0,
        "192.168.10.111": 1,
        "192.168.10": 1,
        "12345.67": 1,
    }.items():
        assert len(api.all("sessions", q=asked)) == count, asked


def test_exact_matches_come_first_on_every_page(api):
    texts = ["a universe", "the university", "one universe", "universes", "my universe"]
    ids = [api.session(title="t").add((text, "ok")).id for text in texts]
    expected = [ids[n] for n in (4, 2, 0, 3)]
    for limit in (1, 2, 3, 50):
        assert [it["id"] for it in api.all("sessions", q="universe", limit=limit)][:4] == expected
        assert [it["id"] for it in api.admin.all("admin/sessions", q="universe", limit=limit)][:4] == expected
        assert [it["session_id"] for it in api.admin.all("admin/turns", q="universe", limit=limit)][:4] == expected


def test_recall_prefers_the_identifier_that_was_asked_for(lite):
    orders = [(f"Order SO-2026-{n:04} has invoice INV-2026-{n + 1:04}.", "ok") for n in range(200)]
    chat = lite.start(profile={"max_turns": 4, "recall_tokens": 100}).session().add(*orders, *FILLER)
    assert [it["text"] for it in chat.preview("Where is SO-2026-0078?")["passages"] if it["side"] == "message"] == [
        orders[78][0]
    ]
