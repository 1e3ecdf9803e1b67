import pytest

ARTICLES = {
    "returns/phones.md": "# Returning a phone\n\nA phone can be returned within 14 days.",
    "returns/laptops.md": "# Returning a laptop\n\nA laptop can be returned within 30 days.",
    "laptop-care.md": "# Laptop care\n\nKeep your laptop dry. Clean the laptop with a cloth. Laptops dislike heat.",
    "password.md": "---\ntitle: 'Passwords'\nurl: https://shop.example/pw\n---\nReset your password under Settings.",
    "发票.md": "# 开具发票\n\n订单完成后可以在线申请电子发票。",
    "手机保修.md": "# 手机保修\n\n手机的保修期是一年。",
    "电脑保修.md": "# 电脑保修\n\n电脑的保修期是两年。",
    "电脑清洁.md": "# 电脑清洁\n\n请用软布擦拭电脑，保持电脑干燥。",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in ARTICLES.items():
        (path := tmp_path / "articles" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(text)
    return tmp_path / "articles"


@pytest.fixture
def desk(stack, folder):
    """A client of a service whose default profile answers from the folder."""
    api = stack.start(profile={"knowledge": ["help"]})
    assert stack.run("knowledge", "sync", "help", folder).exit_code == 0
    return api
