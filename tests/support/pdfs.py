"""PDFs that are hard to read truly, drawn on the spot."""

import io

from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfgen.canvas import Canvas

CHINESE = "STSong-Light"  # it is not embedded
pdfmetrics.registerFont(UnicodeCIDFont(CHINESE))
PEOPLE = [("姓名", "性别", "吸烟", "年龄"), ("王小明", "男", "否", "34"), ("李华", "女", "是", "28")]
LEFT = [f"The left column goes on with its own sentence number {n}." for n in range(1, 13)]
RIGHT = [f"Meanwhile the right one tells of another matter in line {n}." for n in range(1, 13)]


def drawn(*pages, font="Helvetica"):
    """Each page is a function that draws on the canvas."""
    canvas = Canvas(saved := io.BytesIO(), pagesize=(600, 800))
    for page in pages:
        canvas.setFont(font, 11)
        page(canvas)
        canvas.showPage()
    canvas.save()
    return saved.getvalue()


def lines(*texts, x=50, top=740):
    def draw(canvas):
        for number, text in enumerate(texts):
            canvas.drawString(x, top - 15 * number, text)

    return draw


def table(rows, *, by_column=False, width=110):
    def draw(canvas):
        cells = [(x, y, text) for y, row in enumerate(rows) for x, text in enumerate(row) if text]
        for x, y, text in sorted(cells) if by_column else cells:
            canvas.drawString(50 + width * x, 740 - 20 * y, text)

    return draw


def scan(header="", colour="beige"):
    def draw(canvas):
        canvas.drawImage(ImageReader(Image.new("RGB", (300, 400), colour)), 0, 0, 600, 800)
        canvas.drawString(20, 780, header)

    return draw


def chinese_table():
    return drawn(table(PEOPLE), font=CHINESE)


def chinese_by_the_character():
    def draw(canvas):
        for number, character in enumerate("退款将在三个工作日内到账"):
            canvas.drawString(50 + 11 * number, 740, character)

    return drawn(draw, font=CHINESE)


def statement(angle=0):
    rows = [
        ("Date", "Details", "Paid out", "Paid in"),
        ("1 May", "Rent", "250.00", ""),
        ("2 May", "Gift", "", "250.00"),
    ]

    def draw(canvas):
        canvas.translate(800 * bool(angle), 0)
        canvas.rotate(angle)
        table(rows)(canvas)

    return drawn(draw)


def prices_by_column():
    return drawn(table([("Item", "Price"), ("Tea", "3"), ("Cake", "5")], by_column=True))


def two_columns():
    def draw(canvas):
        canvas.setFontSize(9)
        lines(*LEFT)(canvas)
        lines(*RIGHT, x=320)(canvas)

    return drawn(draw)


def ticked(name):
    def draw(canvas):
        for number, label in enumerate(["Smoker", "Diabetic"]):
            canvas.drawString(80, 745 - 30 * number, label)
            canvas.acroForm.checkbox(name=f"box{number}", x=50, y=740 - 30 * number, checked=label == name)

    return drawn(draw)


def amounts_form():
    def draw(canvas):
        for number, (label, value) in enumerate([("Income", "52000"), ("Debts", ""), ("Savings", "9000")]):
            canvas.drawString(50, 745 - 30 * number, label)
            canvas.acroForm.textfield(
                name=f"f{number}", x=150, y=740 - 30 * number, height=20, value=value, fontSize=11
            )

    return drawn(draw)


def raised_digits():
    def draw(canvas):
        for y, (before, raised, after) in [
            (740, ("We counted 10", "6", " cells.")),
            (700, ("It costs 250", "1", " euros.")),
        ]:
            text = canvas.beginText(50, y)
            for size, rise, piece in [(11, 0, before), (7, 4, raised), (11, 0, after)]:
                text.setFont("Helvetica", size)
                text.setRise(rise)
                text.textOut(piece)
            canvas.drawText(text)

    return drawn(draw)


def broken_lines():
    return drawn(lines("Write to anna.meier-", "schulz@example.com about the order AB-", "2041 soon."))
