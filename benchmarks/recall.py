"""How much of the evidence for a question reaches the prompt."""

import argparse
import math
import time
from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice
from statistics import mean

from benchmarks import dialogues
from benchmarks.rig import BUDGET, REPLY_TOKENS, rig, table
from tests.support.api import ok

BUDGETS = (BUDGET, 16_000)
PLOTTED_BUDGETS = (1000, BUDGET, 8000, 16_000)
TIMES_AS_LONG = 10
MAX_LONG_DIALOGUES = 12
WINDOW_ALONE = {"recall": False, "digest_tokens": 0}


def in_one_session(api, dialogue):
    chat = api.session()
    for first in range(0, len(dialogue.turns), 100):
        ok(api.post(f"{chat.path}/import", turns=dialogue.turns[first : first + 100]))
    return chat


def in_a_session_a_day(api, dialogue):
    """The questions are asked in a new session."""
    days = defaultdict(list)
    for turn in dialogue.turns:
        days[turn["created_at"]].append(turn)
    for turns in days.values():
        in_one_session(api, replace(dialogue, turns=turns))
    return api.session()


def lengthened(listed):
    """Each dialogue with its own questions, in the middle of others."""

    def among_others(index):
        others = list(islice(cycle([*listed[index + 1 :], *listed[:index]]), TIMES_AS_LONG - 1))
        others.insert(TIMES_AS_LONG // 2, listed[index])
        return replace(listed[index], turns=[turn for it in others for turn in it.turns])

    return list(map(among_others, range(0, len(listed), math.ceil(len(listed) / MAX_LONG_DIALOGUES))))


class Trial:
    """Dialogues that have been stored, each under a user of its own."""

    def __init__(self, stack, name, listed, settings, store=in_one_session, scope="session"):
        self.stack, self.name, self.listed, self.settings, self.scope = stack, name, listed, settings, scope
        api = self.start(BUDGET, {})
        self.chats = [store(api.signed_in(f"{name} {n}", "developer"), it) for n, it in enumerate(listed)]
        while stack.sql("SELECT 1 FROM jobs WHERE kind = 'embedding'"):
            time.sleep(0.5)

    def start(self, budget, profile):
        profile = {"summary": False, "recall_scope": self.scope} | self.settings.get("profile", {}) | profile
        model = self.settings["model"] | {"context_tokens": budget + REPLY_TOKENS}
        return self.stack.start(**self.settings | {"model": model, "profile": profile | {"reply_tokens": REPLY_TOKENS}})

    def share(self, budget=BUDGET, listed=None, **profile):
        """The mean score, in percent. `listed` may have other questions for the same dialogues."""
        api, scores = self.start(budget, profile), []
        self.stack.service.jobs.close()  # with recall off, this worker would drop the later trials' embedding jobs
        for number, (chat, dialogue) in enumerate(zip(self.chats, listed or self.listed, strict=True)):
            there = chat.through(api.signed_in(f"{self.name} {number}", "developer"))
            for question, evidence in dialogue.questions:
                prompt = "\n".join(it["content"] for it in there.preview(question)["messages"])
                scores.append(dialogue.score(evidence, prompt))
        return 100 * mean(scores)


def plot(curves, file):
    from matplotlib.figure import Figure

    figure = Figure((7.2, 3.2), layout="constrained", dpi=150)
    for axes, (name, rows) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        budgets, without, with_recall = zip(*rows, strict=True)
        for shares, label, colour in [
            (with_recall, "with memory", "#0f8477"),
            (without, "window alone", "#8593a0"),
        ]:
            axes.plot(budgets, shares, "o-", color=colour, label=label)
            for place in zip(budgets, shares, strict=True):
                axes.annotate(f"{place[1]:.0f}%", place, (0, 6), textcoords="offset points", ha="center", color=colour)
        axes.set(xscale="log", ylim=(0, 112), xlabel="Prompt budget, tokens", title=f"{name}: evidence in the prompt")
        axes.set_xticks(budgets, [f"{budget:,}" for budget in budgets])
        axes.margins(x=0.08)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[-1].legend(frameon=False, loc="center right")
    figure.savefig(file)


def measure(stack, options, settings):
    """Yields the name of each measure, its trial, and any other questions."""
    for name, questions in [("Chinese, in the same words", 0), ("Chinese, in other words", 1)]:
        yield name, Trial(stack, name, dialogues.chinese(questions), settings), None
    sets = dialogues.more_sets(options.more) if options.more else {}
    if options.locomo:
        sets["LoCoMo"] = listed = dialogues.locomo(options.locomo)
        yield "LoCoMo, a session a day", Trial(stack, "days", listed, settings, in_a_session_a_day, "user"), None
    if options.beam:
        sets["BEAM"] = dialogues.beam(options.beam)
    for name, listed in sets.items():
        lengths = {"": list} | ({", ten times as long": lengthened} if options.long else {})
        for suffix, of_length in lengths.items():
            yield name + suffix, (trial := Trial(stack, name + suffix, of_length(listed), settings)), None
            if name == "BEAM" and (about_replies := dialogues.beam(options.beam, "reply_questions")):
                yield f"BEAM's replies{suffix}", trial, of_length(about_replies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--locomo", help="LoCoMo's JSON file")
    parser.add_argument("--beam", help="BEAM's folder chats/100K")
    parser.add_argument("--more", help="a .json.xz of further sets")
    parser.add_argument("--long", action="store_true", help="also measure each dialogue in the middle of nine others")
    parser.add_argument("--tokenizer", default="tiktoken:cl100k_base", help="as in the settings")
    parser.add_argument("--embedding-model", help="the name of an embedding model")
    parser.add_argument("--embedding-url", help="that model's server; without it, the model runs here")
    parser.add_argument("--plot", help="also measure other budgets, and draw them in this file")
    options, rows, curves = parser.parse_args(), [], {}
    settings = {"model": {"tokenizer": options.tokenizer}}
    if options.embedding_model:
        settings["models"] = {"meaning": {"name": options.embedding_model, "base_url": options.embedding_url}}
        settings["profile"] = {"embedding_model": "meaning", "embedding_wait_seconds": 60}
    with rig(postgresql=False) as stack:
        for name, trial, listed in measure(stack, options, settings):
            rows.append((name, *(trial.share(it, listed) for it in BUDGETS)))
            if options.plot and name in ("PrefEval", "BEAM"):
                curves[name] = [(it, trial.share(it, **WINDOW_ALONE), trial.share(it)) for it in PLOTTED_BUDGETS]
    table("Evidence in the prompt, %", ["budget", *(f"{it:,}" for it in BUDGETS)], rows)
    for name, curve in curves.items():
        table(name, ["budget", "window alone", "with digest and recall"], curve)
    if curves:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
