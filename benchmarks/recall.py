"""How much of LoCoMo's evidence reaches the prompt, and how a search scales. Usage: recall.py LOCOMO_JSON [PLOT]."""

import sys
from statistics import mean, median

from benchmarks import locomo
from benchmarks.rig import BUDGET, REPLY_TOKENS, milliseconds, rig, table
from benchmarks.text import past
from chatsvc.domain.callers import Caller
from tests.support.api import ok

BUDGETS = (1000, 2000, BUDGET, 6000, 12_000)


def evidence_shares(stack, dialogues):
    api = stack.start()
    chats = [api.session() for _ in dialogues]
    for chat, dialogue in zip(chats, dialogues, strict=True):
        ok(api.post(f"{chat.path}/import", turns=dialogue.turns))

    def share(budget, recall):
        there = stack.start(
            model={"context_tokens": budget + REPLY_TOKENS}, profile={"summary": False, "recall": recall}
        )
        scores = []
        for chat, dialogue in zip(chats, dialogues, strict=True):
            for question, evidence in dialogue.questions:
                prompt = "\n".join(it["content"] for it in chat.through(there).preview(question)["messages"])
                scores.append(mean(text in prompt for text in evidence))
        return 100 * mean(scores)

    return [(budget, share(budget, False), share(budget, True)) for budget in BUDGETS]


def search_times(stack):
    """Questions of one rare identifier and three common words, against turns that have an identifier each."""
    api, service, sessions = stack.start(), stack.service, []
    for length in (1000, 10_000):
        chat = api.session().add(*[(f"{asked} ticket T{n}", reply) for n, (asked, reply) in enumerate(past(length))])
        sessions.append(service.stores.sessions.get(chat.id))
    profile, times = service.profiles.choose(Caller("alice"), "default"), ([], [])
    for number in range(100, 900, 8):
        question = f"What was the price and the plan in ticket T{number}?"
        for session, samples in zip(sessions, times, strict=True):
            found = []
            samples.append(
                milliseconds(
                    lambda *a, f=found: f.extend(service.pipeline.prompts.retriever.search(*a)),
                    session,
                    profile,
                    question,
                    session.turn_count,
                    session.turn_count + 1,
                )
            )
            assert number + 1 in {passage.number for passage in found}
    short, long = map(median, times)
    return short, long, long / short


def plot(rows, file):
    from matplotlib.figure import Figure

    budgets, without, with_recall = zip(*rows, strict=True)
    axes = Figure((6.4, 3.2), layout="constrained", dpi=150).subplots()
    for shares, label, colour in [(with_recall, "with recall", "#0f8477"), (without, "window alone", "#8593a0")]:
        axes.plot(budgets, shares, "o-", color=colour, label=label)
        for place in zip(budgets, shares, strict=True):
            axes.annotate(f"{place[1]:.0f}%", place, (0, 6), textcoords="offset points", ha="center", color=colour)
    axes.set(xscale="log", ylim=(0, 100), xlabel="Prompt budget, tokens", ylabel="LoCoMo evidence in the prompt, %")
    axes.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    axes.figure.savefig(file)


def main(data, picture=None):
    with rig(postgresql=False) as stack:
        rows = evidence_shares(stack, locomo.read(data))
        searches = [("SQLite", *search_times(stack))]
    table("Evidence in the prompt, %", ["budget", "window alone", "with recall"], rows)
    with rig() as stack:
        searches.append(("PostgreSQL", *search_times(stack)))
    table("Median ms for a recall", ["", "1,000 turns", "10,000 turns", "ratio"], searches)
    if picture:
        plot(rows, picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
