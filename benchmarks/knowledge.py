"""What a search of a collection adds to a turn's CPU time, and how often the right article is among those given."""

import random
import tempfile
import time
import tomllib
from collections import defaultdict
from itertools import cycle, islice, product
from pathlib import Path

from benchmarks.rig import Line, cpu_seconds, rig, table
from benchmarks.text import words
from tests.support.api import of_type
from tests.support.model import ScriptedModel, says

SIZES = (1000, 10_000)
ROUNDS, TURNS_A_ROUND, PRODUCTS_ASKED = 10, 30, 3
HELP_CENTRE = tomllib.loads(Path(__file__).with_name("help_centre.toml").read_text())
SYLLABLES = {
    "en": ["Ka Lo Mi Ne Ru Sa To Vi".split(), "ba de fi go ku lo ma ni".split(), "ra x n ko ta vo lo zu".split()],  # noqa: SIM905
    "zh": ["青白金银紫赤苍翠", "鹤鲸豹鹿鹰狐燕麟", "星云峰湖岚泉辰川"],
}


def products(language, size):
    names = ["".join(it) for it in product(*SYLLABLES[language])]
    return random.Random(0).sample(names, size // sum(len(it["topics"]) for it in HELP_CENTRE.values()))


def write_articles(folder, size):
    for language, own in HELP_CENTRE.items():
        for name, (topic, (title, text, *_)) in product(products(language, size), enumerate(own["topics"])):
            (folder / f"{name}-{topic}.md").write_text(f"# {title}\n\n{text}\n{own['footer']}".replace("{}", name))


def conversations(size):
    """Yields the language, the kind of question, the messages, and the article that answers the last."""
    for language, own in HELP_CENTRE.items():
        *names, other = products(language, size)[: PRODUCTS_ASKED + 1]
        for name, (topic, (*_, shared, avoided)) in product(names, enumerate(own["topics"])):
            right = f"{name}-{topic}.md"
            yield language, "shares words", [shared.format(name)], right
            yield language, "follow-up", [shared.format(other), own["follow_up"].format(name)], right
            yield language, "avoids its words", [avoided.format(name)], right


def hit_rates(node, size):
    hits = defaultdict(list)
    for language, kind, messages, right in conversations(size):
        chat = node.api.session()
        given = [it["id"] for it in of_type([chat.say(it) for it in messages][-1], "source")]
        hits[language, kind].append((right in given, given[:1] == [right]))
    for (language, kind), found in hits.items():
        yield (
            f"{size:,}",
            language,
            kind,
            len(found),
            *(f"{sum(it) / len(found):.0%}" for it in zip(*found, strict=True)),
        )


def milliseconds(stack, model, node, size):
    """For a turn with no documents, with the same documents sent as `context`, and with the search."""
    asked = [messages for _, kind, messages, _ in conversations(size) if kind == "follow-up"]
    messages = list(islice(cycle(it for each in random.Random(0).sample(asked, 15) for it in each), TURNS_A_ROUND))
    chat, texts, processes = (
        node.api.session(),
        {},
        (node.process, stack.postgresql.process, stack.redis_server.process),
    )
    contexts = [of_type(chat.say(it), "source") for it in messages]
    for source in (it for each in contexts for it in each):
        texts[source["id"]] = node.api.admin.get(f"admin/knowledge/help{size}/documents/{source['id']}").json()["text"]
    sent = [[{"id": it["id"], "title": it["title"], "text": texts[it["id"]]} for it in each] for each in contexts]
    cases, seconds = [("plain", False), ("plain", True), ("default", False)], defaultdict(float)
    for number in range(ROUNDS):
        for profile, has_context in random.Random(number).sample(cases, len(cases)):
            path = f"/api/v1/{node.api.session(profile=profile).path}/turns"
            before = sum(map(cpu_seconds, processes))
            with Line(node.port) as line:
                for message, context in zip(messages, sent, strict=True):
                    line.post(path, {"message": message} | ({"context": context} if has_context else {}))
            seconds[profile, has_context] += sum(map(cpu_seconds, processes)) - before
            model.requests.clear()
    return [1000 * seconds[it] / (ROUNDS * TURNS_A_ROUND) for it in cases]


def main():
    costs, rates = [], []
    with rig() as stack, ScriptedModel() as model:
        model.default = says(words(100, 0))
        for size in SIZES:
            profiles = {"default": {"knowledge": [f"help{size}"]}, "plain": {"description": "No collection."}}
            node = stack.node(workers=1, model={"base_url": model.url, "context_tokens": 128_000}, profiles=profiles)
            with tempfile.TemporaryDirectory() as folder:
                write_articles(Path(folder), size)
                syncs = []
                for _ in range(2):
                    began = time.monotonic()
                    assert stack.run("knowledge", "sync", f"help{size}", folder).exit_code == 0
                    syncs.append(time.monotonic() - began)
            rates += hit_rates(node, size)
            plain, sent, searched = milliseconds(stack, model, node, size)
            costs.append((f"{size:,}", *syncs, plain, sent, searched, searched / sent, searched / plain))
            node.stop()
    head = ["articles", "sync, s", "again, s", "no documents, ms", "sent, ms", "searched, ms", "÷ sent", "÷ none"]
    table("CPU for a turn, in the service and its stores", head, costs)
    table("The right article", ["articles", "language", "question", "asked", "given", "first"], rates)


if __name__ == "__main__":
    main()
