"""Simulates providers' prompt caches, to work out what a series of requests would cost."""

import hashlib
import json
from dataclasses import dataclass

MIN_CACHED_TOKENS = 1024
LOOKBACK_BLOCKS = 20  # how far before a mark Anthropic looks for an entry
MARKS = ("cache_control", "prompt_cache_breakpoint")
# In units of a plain prompt token.
READ, WRITE, REPLY = 0.1, 1.25, 5


@dataclass(frozen=True)
class Block:
    prefix: bytes  # a digest of the prompt up to and with this block
    end: int  # the tokens of the same
    is_marked: bool


@dataclass(frozen=True)
class Charge:
    prompt: int
    read: int
    written: int
    reply: int = 0

    @property
    def cost(self):
        return self.prompt - self.read - self.written + READ * self.read + WRITE * self.written + REPLY * self.reply


def blocks_of(body, count):
    """A request to any of the three APIs as the provider sees it, whatever its marks and its shapes of content."""
    system = [{"role": "system", "content": body["system"]}] if "system" in body else []
    blocks, prefix, end, marks = [], b"", 0, set()
    for message in [{"content": [{"tools": body.get("tools")}]}, *system, *body.get("messages", body.get("input"))]:
        content = message.get("content") or message.get("output") or ""
        for part in [{"text": content}] if isinstance(content, str) else content:
            text = part["text"] if "text" in part else json.dumps({k: v for k, v in part.items() if k not in MARKS})
            prefix = hashlib.sha1(
                prefix + f"{message.get('role')} {message.get('tool_calls')} {text}".encode()
            ).digest()
            end += count(text) + 4
            blocks.append(Block(prefix, end, any(mark in part for mark in MARKS)))
            marks |= part.keys() & MARKS
    is_anthropic = "system" in body or "cache_control" in marks
    is_implicit = not is_anthropic and body.get("prompt_cache_options", {}).get("mode") != "explicit"
    return [*blocks[:-1], Block(prefix, end, True)] if is_implicit else blocks


class AutomaticCache:
    """Keeps every prefix of every prompt, and charges nothing for that."""

    def __init__(self):
        self.entries = set()

    def charge(self, blocks, reply=0):
        read = max((it.end for it in blocks if it.prefix in self.entries), default=0)
        self.entries.update(it.prefix for it in blocks if it.end >= MIN_CACHED_TOKENS)
        return Charge(blocks[-1].end, read, 0, reply)


class MarkedCache(AutomaticCache):
    """Keeps only the prefixes that end at a mark, and charges for writing them."""

    def charge(self, blocks, reply=0):
        marks = [n for n, it in enumerate(blocks) if it.is_marked and it.end >= MIN_CACHED_TOKENS]
        assert len(marks) <= 4
        looked_at = (it for n in marks for it in blocks[max(0, n - LOOKBACK_BLOCKS) : n + 1])
        read = max((it.end for it in looked_at if it.prefix in self.entries), default=0)
        self.entries.update(blocks[n].prefix for n in marks)
        return Charge(blocks[-1].end, read, blocks[marks[-1]].end - read if marks else 0, reply)
