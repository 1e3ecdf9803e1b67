import json
import re
from pathlib import Path

import chatsvc.web

STATIC = Path(chatsvc.web.__file__).parent / "static"
STRING = r'"(?:[^"\\]|\\.)*"'


def test_every_text_has_one_translation_with_the_same_placeholders():
    source = "".join(path.read_text() for path in STATIC.glob("*/*.js"))
    used = set(map(json.loads, re.findall(rf"\bt\(({STRING})", source)))
    pairs = re.findall(rf"({STRING}): ({STRING}),", (STATIC / "shared/chinese.js").read_text())
    assert sorted(json.loads(english) for english, _ in pairs) == sorted(used)
    for english, chinese in pairs:
        assert set(re.findall(r"{\w+}", english)) == set(re.findall(r"{\w+}", chinese))
