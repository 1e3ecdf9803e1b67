"""How much of each prompt a model server can reuse from the one before."""

import argparse
from itertools import pairwise, takewhile
from operator import eq

import httpx
import tiktoken

from benchmarks import dialogues
from benchmarks.rig import BARE, BUDGET, rig, table
from benchmarks.text import message, past, words
from tests.support.model import ScriptedModel, says

WARM_UP = 20
SUMMARY_WORDS = 200


def replay(stack, turns, profile):
    """Tokens shared with the prompt before, and the prompt's size, for each turn after the warm-up."""
    with ScriptedModel() as model, ScriptedModel() as scribe:
        scribe.default = lambda wire: says(words(SUMMARY_WORDS, len(scribe.requests)))(wire)
        writer = stack.base["models"]["default"] | {"base_url": scribe.url}
        settings = {"model": {"base_url": model.url}, "models": {"scribe": writer}}
        chat = stack.start(profile=profile | {"summary_model": "scribe"}, **settings).session()
        for asked, reply in turns:
            model.script(says(reply))
            chat.say(asked)
            stack.settle()
    encode = tiktoken.get_encoding("cl100k_base").encode
    prompts = [
        encode("".join(f"<{it['role']}>\n{it['content']}\n" for it in sent["messages"])) for sent in model.requests
    ]
    return [(sum(takewhile(bool, map(eq, *pair))), len(pair[1])) for pair in pairwise(prompts[WARM_UP - 1 :])]


def row(name, counts):
    shared, sent = map(sum, zip(*counts, strict=True))
    return name, 100 * shared / sent, 100 * sent / len(counts) / BUDGET


def on_llama_server(stack, url, tokenizer, turns=30, window=1024, reply_tokens=24):
    """The same messages through chatsvc, and through a window that drops one turn at a time."""
    wired = {"base_url": url, "name": None, "tokenizer": tokenizer, "context_tokens": window}
    chat = stack.start(model=wired, profile=BARE | {"reply_tokens": reply_tokens}).session()
    ours = [chat.say(message(number))["usage"] for number in range(turns)]
    first_trim = next(n for n in range(1, turns) if ours[n]["prompt_tokens"] < ours[n - 1]["prompt_tokens"])
    system = chat.prompt(1)["messages"][0]
    said = [
        {"role": role, "content": it[key]}
        for it in chat.turns()
        for role, key in [("user", "message"), ("assistant", "reply")]
    ]
    sliding = []
    for number in range(first_trim - 1, turns):
        messages = [system, *said[2 * max(0, number - first_trim + 2) : 2 * number + 1]]
        body = {"messages": messages, "max_tokens": 1}
        usage = httpx.post(f"{url}/chat/completions", json=body, timeout=300).raise_for_status().json()["usage"]
        sliding.append((usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]))
    trimmed = [(it["cached_tokens"], it["prompt_tokens"]) for it in ours[first_trim:]]
    return [row("chatsvc", trimmed)[:2], row("sliding window", sliding[1:])[:2]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--locomo", help="LoCoMo's JSON file")
    parser.add_argument("--beam", help="BEAM's folder chats/100K")
    parser.add_argument("--llama-url", help="measure on this llama-server instead, which has a 1,024-token window")
    parser.add_argument("--tokenizer", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct", help="that server's tokenizer")
    options = parser.parse_args()
    with rig(postgresql=False) as stack:
        if options.llama_url:
            return table(
                "llama-server", ["", "cached, %"], on_llama_server(stack, options.llama_url, options.tokenizer)
            )
        rows = [
            row("summary on, recall off", replay(stack, past(100), {"recall": False})),
            row("both off", replay(stack, past(100), BARE)),
        ]
        for name, read, path in [("LoCoMo", dialogues.locomo, options.locomo), ("BEAM", dialogues.beam, options.beam)]:
            if path:
                said = [[(it["message"], it["reply"]) for it in each.turns] for each in read(path)]
                rows.append(row(f"{name}, both on", [count for turns in said for count in replay(stack, turns, {})]))
        return table("Prompt reuse", ["", "shared with the prompt before, %", "budget used, %"], rows)


if __name__ == "__main__":
    main()
