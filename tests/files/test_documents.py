"""What a model is given of PDFs, Office files, web pages, e-mail and texts in old encodings."""

import io
import re
import zipfile
from contextlib import closing
from datetime import datetime
from email.message import EmailMessage
from pathlib import Path

import docx
import openpyxl
import pptx
import pytest
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from chatsvc.domain.errors import InvalidFile
from chatsvc.files.decoder import Decoder
from chatsvc.settings import load_settings
from tests.support import pdfs, uploads
from tests.support.api import Chat, ok, refusal
from tests.support.model import refuses
from tests.support.uploads import images_in

pytestmark = pytest.mark.slow
SIGNED = "Envelope ID: 0F2A7C44-91B3-4D6E-8A15-C3E9B7D20F61-SIGNED01"


@pytest.fixture(scope="module")
def read():
    """One process for all the files, since starting one takes longer than reading."""
    with closing(Decoder(load_settings(environ={}).limits)) as decoder:
        yield decoder.read


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def rows(text):
    return [tuple(re.split(" {2,}", line.strip())) for line in text.splitlines()[1:]]


def test_a_chinese_pdf_keeps_every_character_with_no_font_on_the_host(read):
    assert rows(read("a.pdf", pdfs.chinese_table()).text) == pdfs.PEOPLE
    assert read("a.pdf", pdfs.chinese_by_the_character()).text == "[Page 1]\n退款将在三个工作日内到账"


@pytest.mark.parametrize("angle", [0, 90])
def test_a_value_stands_under_its_column(read, angle):
    _, head, rent, gift = read("a.pdf", pdfs.statement(angle)).text.splitlines()
    assert (rent.index("250.00"), gift.index("250.00")) == (head.index("Paid out"), head.index("Paid in"))


def test_a_table_is_read_by_rows_and_prose_by_columns(read):
    assert rows(read("a.pdf", pdfs.prices_by_column()).text) == [("Item", "Price"), ("Tea", "3"), ("Cake", "5")]
    assert list(filter(None, read("a.pdf", pdfs.two_columns()).text.splitlines()[1:])) == pdfs.LEFT + pdfs.RIGHT


def test_a_form_has_each_tick_and_value_beside_its_label(read):
    assert rows(read("a.pdf", pdfs.ticked("Smoker")).text) == [("[x]", "Smoker"), ("[ ]", "Diabetic")]
    assert rows(read("a.pdf", pdfs.ticked("Diabetic")).text) == [("[ ]", "Smoker"), ("[x]", "Diabetic")]
    filled = [("Income", "[52000]"), ("Debts", "[empty]"), ("Savings", "[9000]")]
    assert rows(read("a.pdf", pdfs.amounts_form()).text) == filled


def test_raised_digits_and_the_hyphens_of_names_are_kept(read):
    assert read("a.pdf", pdfs.raised_digits()).text.endswith("We counted 10⁶ cells.\nIt costs 250¹ euros.")
    assert "anna.meier-schulz@example.com about the order AB-2041" in read("a.pdf", pdfs.broken_lines()).text


def test_a_word_file_has_its_tables_and_its_header(read):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Ref. KD-77"
    document.add_heading("退款政策", 1)
    document.add_paragraph("10").add_run("6").font.superscript = True
    table = document.add_table(3, 3)
    for y, row in enumerate([("Kind", "Item", "Price"), ("Food", "Tea", "3"), ("", "Cake", "5")]):
        for x, text in enumerate(row):
            table.cell(y, x).text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    reading = read("letter", saved(document))
    assert (reading.title, reading.warnings) == ("退款政策", [])
    assert all(it in reading.text for it in ("10<sup>6</sup>", "| Food | Tea | 3 |", "| Food | Cake | 5 |", "KD-77"))


def test_a_workbook_has_each_sheet_with_its_cells_as_they_are_meant(read):
    book = openpyxl.Workbook()
    book.active.append(["Name", "Out", "In", "Rate", "Code", "Day", "Sum"])
    book.active.append(["李华, jr", None, 250.5, 0.15, 42, datetime(2026, 3, 4), "=B2+C2"])  # noqa: DTZ001
    for cell, shown_as in [("C2", '"€"0.00'), ("D2", "0%"), ("E2", "00000")]:
        book.active[cell].number_format = shown_as
    book.create_sheet("Notes")["B3"] = 0.1 + 0.2
    assert read("a.xlsx", saved(book)).text.splitlines() == [
        "[Sheet Sheet]",
        "Name,Out,In,Rate,Code,Day,Sum",
        '"李华, jr",,€250.5,15%,00042,2026-03-04,=B2+C2',
        "",
        "[Sheet Notes]",
        ",0.3",
    ]


def test_slides_have_their_text_notes_and_charts_and_say_what_is_missing(read):
    deck = pptx.Presentation()
    slide, figures = deck.slides.add_slide(deck.slide_layouts[5]), CategoryChartData()
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "Sales", "Smile."
    figures.categories = ["May", "June"]
    figures.add_series("Tea", (3, 5))
    slide.shapes.add_chart(XL_CHART_TYPE.LINE, 0, 3_000_000, 900_000, 900_000, figures)
    slide.shapes.add_picture(io.BytesIO(uploads.image()), 0, 5_000_000)
    reading = read("a.pptx", saved(deck))
    assert reading.text == "[Slide 1]\nSales\n| Chart | May | June |\n| Tea | 3.0 | 5.0 |\nSpeaker's notes: Smile."
    assert reading.warnings == ["Its pictures and diagrams were not read."]


def test_a_web_page_gives_what_it_shows_in_the_encoding_that_it_declares(read):
    page = '<meta charset="gbk"><title>帮助</title><script>x()</script><h1>退款</h1><table><tr><td>3<td>5</table>'
    reading = read("a.html", page.encode("gbk"))
    assert (reading.title, reading.text.splitlines()[:3], reading.warnings) == ("帮助", ["# 退款", "", "| 3 | 5 |"], [])
    assert read("a.txt", b"<html><b>source</b>").text == "<html><b>source</b>"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<details><summary>Fee 3</summary>5 days</details><button>4</button><button>2</button>", "Fee 3 5 days 4 2"),
        ("<select><option>Free<option selected>Pro</select>", "[Free / Pro (chosen)]"),
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "(1)/(2)"),
        ("<table><tr><td>x|y<td>z</table>", "| x\\|y | z | | --- | --- |"),
        ("<p>Fee 5<p style='display: none'>Fee 50", "Fee 5 [hidden until shown: Fee 50 ]"),
        ("<ol type=i start=4><li>x<li value=9>y<li>z</ol>", "* iv. x * ix. y * x. z"),
    ],
)
def test_a_web_page_keeps_its_values_apart(read, page, text):
    assert read("a.html", f"<html><body>{page}".encode()).text.split() == text.split()


@pytest.mark.parametrize(
    ("text", "saved_as", "declared", "given"),
    [
        ("Price €5 “x”", "cp1252", "iso-8859-1", None),
        ("朱镕基", "gbk", "gb2312", None),
        ("Hélène", "utf-8", "windows-1252", None),
        ("Hello world!", "ascii", "utf-16", None),
        ("Hélène", "utf-8-sig", "utf-8", "windows-1252"),
    ],
)
def test_a_label_that_is_not_exact_garbles_nothing(read, text, saved_as, declared, given):
    reading = read("a.html", f'<meta charset="{declared}"><p>{text}</p>'.encode(saved_as), charset=given)
    assert (reading.text, reading.warnings) == (text, [])


def test_a_word_file_keeps_its_clause_numbers_fields_and_equations(read):
    document = docx.Document()
    for clause in ("Term", "Fees"):
        document.add_paragraph(clause, "List Number")
        paragraph = document.add_paragraph("It is ")
    for xml in [
        '<w:fldSimple {} w:instr="REF a"><w:r><w:t>EUR</w:t></w:r></w:fldSimple>',
        "<m:oMath {}><m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f></m:oMath>",
        "<m:oMath {}><m:rad><m:e><m:r><m:t>9</m:t></m:r></m:e></m:rad></m:oMath>",
    ]:
        paragraph._p.append(docx.oxml.parse_xml(xml.format(docx.oxml.ns.nsdecls("w", "m"))))
    reading = read("a.docx", saved(document))
    assert reading.text.split("\n\n") == ["1. Term", "It is", "2. Fees", "It is EUR(1)/(2)[equation]"]
    assert reading.warnings == ["Some of its equations were not read."]


def test_a_number_keeps_its_currency_and_unit(read):
    book = openpyxl.Workbook()
    shown = {"[$R$-416] #,##0": "R$ 1234", '0" kg"': "1234 kg", "00000-0000": "00000-1234", '#,##0,"k"': "1234"}
    shown |= {'_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)': "$1234", "#,##0\\ [$zł-415]": "1234 zł", "0.00E+00": "1234"}
    for row, shown_as in enumerate(shown, 1):
        book.active.cell(row, 1, 1234).number_format = shown_as
    book.active.merge_cells("B1:B2")
    reading = read("a.xlsx", saved(book))
    assert reading.text.splitlines()[1:] == list(shown.values())
    assert reading.warnings == ["A cell that spans several rows was read in the first of them only."]


def test_a_slide_keeps_raised_and_struck_text(read):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    for text, style in [("10", {}), ("6", {"baseline": "30000"}), ("old", {"strike": "sngStrike"})]:
        run = slide.shapes.title.text_frame.paragraphs[0].add_run()
        run.text = text
        run.font._element.attrib.update(style)
    assert read("a.pptx", saved(deck)).text == "[Slide 1]\n10<sup>6</sup>~~old~~"


@pytest.mark.parametrize("subtype", ["plain", "html"])
def test_an_email_gives_its_text_and_names_its_attachments(read, subtype):
    message = EmailMessage()
    message["Subject"] = "订单"
    message.set_content("请尽快退款。", subtype, "gbk", "base64")
    message.add_attachment(b"1", "application", "pdf", filename="bill.pdf")
    reading = read("a.eml", message.as_bytes())
    assert reading.text == "Subject: 订单\n\n请尽快退款。"
    assert reading.warnings == ["Its attachments were not read: bill.pdf."]


def bomb():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("[Content_Types].xml", "")
        archive.writestr("word/document.xml", bytes(201 * 2**20))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: rb"{\rtf1\ansi\ansicpg936 \'cd\'cb\'bf\'ee}", "RTF"),
        (lambda: b"\xd0\xcf\x11\xe0" + bytes(600), "password or an old format"),
        (lambda: saved(docx.Document())[:3000], "damaged"),
        (lambda: saved(docx.Document()), "no text"),
        (bomb, "unpacks to more than"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_the_next_is_read(read, content, cause):
    with pytest.raises(InvalidFile, match=cause):
        read("a.docx", content())
    assert read("a.txt", b"Fine.").text == "Fine."


def test_a_reader_that_takes_too_long_is_stopped_and_the_next_file_is_read(read, monkeypatch):
    slow = pdfs.drawn(*[pdfs.lines(*pdfs.LEFT * 3)] * 200)
    with monkeypatch.context() as patch:
        patch.setattr("chatsvc.files.decoder.SECONDS", 0.01)
        with pytest.raises(InvalidFile, match="could not be read within"):
            read("a.pdf", slow)
    assert read("a.txt", b"Fine.").text == "Fine."


@pytest.mark.parametrize(("names", "charset"), [("Hélène Lefèvre", "windows-1252"), ("张伟 王芳 李娜", "gbk")])
def test_a_guessed_encoding_is_named_and_can_be_corrected(lite, model, names, charset):
    api = lite.start()
    table = "".join(["id,name\n", *(f"{n},Smith\n" for n in range(60)), f"61,{names}"]).encode(charset)
    guessed = ok(api.try_upload("a.csv", table))
    assert guessed["guessed_charset"] in guessed["warnings"][0]
    told = ok(api.try_upload("a.csv", table, charset=charset))
    api.session().say("Read.", attachments=[told["id"]])
    assert (told["warnings"], told["guessed_charset"], names in model.said[0]) == ([], None, True)
    for wrong, cause in [("utf-8", "not valid utf-8"), ("klingon", "charset"), ("zlib", "charset")]:
        assert cause in refusal(api.try_upload("a.csv", table, charset=wrong))[2]


def test_a_heic_photo_reaches_the_model_as_a_jpeg(lite, model):
    chat = lite.start().session()
    chat.say(
        "Look.", attachments=[chat.api.upload("a.HEIC", Path(uploads.__file__).with_name("red.heic").read_bytes())]
    )
    [seen] = images_in(model.last)
    assert (seen.format, seen.size, seen.getpixel((9, 9))[0] > 240) == ("JPEG", (400, 300), True)


def test_scanned_pages_go_as_pictures_or_else_the_user_is_told(lite, full, model, tmp_path):
    large = {"context_tokens": 32_000}
    api = lite.start(model=large, database_url=None)
    mixed = ok(api.try_upload("a.pdf", pdfs.drawn(pdfs.lines("Cover"), pdfs.scan(colour="red"), pdfs.scan(SIGNED))))
    assert "scans, and their text was not read: 2–3." in mixed["warnings"][0]
    chat = api.session()
    for message, attached in [("Read.", [mixed["id"]]), ("And?", [])]:
        assert chat.say(message, attachments=attached)["omitted"]["files"] == []
        assert [it.getpixel((400, 400))[1] < 50 for it in images_in(model.last)] == [True, False]
    assert chat.prompt(2)["messages"][1]["images"] == [f"{mixed['id']}#2", f"{mixed['id']}#3"]

    (file := tmp_path / "all.jsonl").write_bytes(api.admin.get("admin/export").content)
    assert full.run("archive", "import", file).exit_code == 0
    Chat(full.start(model=large), chat.id).say("Again.")
    assert len(images_in(model.last)) == 2

    model.script(refuses(500, {"error": {"message": "image input is not supported - hint: provide the mmproj"}}))
    for settings in (large, large | {"images": False}, {"context_tokens": 4096}):
        there = lite.start(model=settings, database_url=None).session()
        assert there.say("Read.", attachments=[mixed["id"]])["omitted"]["files"] == [mixed["id"]]
        assert there.prompt(1)["messages"][1]["content"].count("This page is a scan") == 2

    only_scans = api.upload("b.pdf", pdfs.drawn(*[pdfs.scan(SIGNED)] * 3))
    blind = lite.start(model={"images": False}, database_url=None).session()
    assert "has only scanned pages" in refusal(blind.send("Read.", attachments=[only_scans]))[2]


def test_a_passage_names_its_page(lite, model):
    pages = [[f"Clause {page}.{n} covers the usual matters in the usual way." for n in range(40)] for page in range(15)]
    pages[8][20] = "The warranty on kettles lasts nine years."
    chat = lite.start().session()
    file = chat.api.upload("terms.pdf", pdfs.drawn(*(pdfs.lines(*it) for it in pages)))
    chat.say("How long is the kettle warranty?", attachments=[file])
    assert re.findall(r"\[Page (\d+)\]", model.said[0].partition("kettles lasts")[0])[-1] == "9"
    assert chat.prompt(1)["messages"] == model.last["messages"]


def test_of_two_files_with_one_name_the_model_is_told_which_is_newer(lite, model):
    chat, filler = lite.start().session(), "This clause covers the usual matters in the usual way. " * 400
    for days in (30, 90):
        chat.say("Read.", attachments=[chat.api.upload("c.txt", f"{filler}The notice period is {days} days.".encode())])
    chat.say("What is the notice period?")
    order = re.findall(r"an older one|the newest|\d0 days", model.said[-1])
    assert order == ["an older one", "30 days", "the newest", "90 days"]


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_rows_come_with_their_header_after_their_turn_has_left_the_window(lite, model, kind):
    table, book = [("sku", "net", "gross"), *((f"item{n}", n, n) for n in range(1500))], openpyxl.Workbook()
    book.active["A1"], sheet = "Prices", book.create_sheet("Stock")
    for row in table:
        sheet.append(row)
    content = saved(book) if kind == "xlsx" else "\n".join(",".join(map(str, it)) for it in table).encode()
    chat = lite.start(profile={"max_turns": 2, "summary": False}).session()
    chat.say("Read.", attachments=[chat.api.upload(f"a.{kind}", content)])
    for message in ("Thanks.", "Thanks.", "Thanks.", "What of item1200?"):
        chat.say(message)
    assert re.search(r"sku,net,gross.*item1200,1200", model.said[-1], re.DOTALL)
