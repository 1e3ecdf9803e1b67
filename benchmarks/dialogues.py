"""Reads the sets of conversations as turns with questions. The benchmarks page says where they are from."""

import gzip
import json
import lzma
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean

MAX_MESSAGE_CHARS = 100_000


@dataclass(frozen=True)
class Dialogue:
    turns: list[dict]
    questions: list[tuple[str, list[str]]]  # each with the texts of its evidence
    share_quoted: Callable[[str, str], float] = lambda evidence, prompt: evidence in prompt

    def score(self, evidence, prompt):
        return mean(self.share_quoted(text, prompt) for text in evidence)


def locomo(path):
    return [_locomo_dialogue(sample) for sample in json.loads(Path(path).read_bytes())]


def beam(path, questions="questions"):
    """`path` is the published `chats/100K` folder, or a .json.gz whose items have `turns` and `questions`."""
    if (path := Path(path)).is_dir():
        samples = [_published_beam(file.parent) for file in sorted(path.glob("*/chat.json"))]
    else:
        samples = json.loads(gzip.decompress(path.read_bytes()))
    return [
        Dialogue(it["turns"], [(q["question"], q["evidence"]) for q in it[questions]], _share_of_sentences)
        for it in samples
        if questions in it
    ]


def more_sets(path):
    """`path` is a .json.xz that maps each set's name to a list of `{turns, questions}`."""
    return {
        name: [
            Dialogue(it["turns"], [(q["question"], q["evidence"]) for q in it["questions"]], _stands_whole)
            for it in samples
        ]
        for name, samples in json.loads(lzma.decompress(Path(path).read_bytes())).items()
    }


def chinese(wording):
    """Facts among small talk. `wording` is 0 for the questions in a fact's own words, and 1 for the others."""
    written = tomllib.loads(Path(__file__).with_name("chinese.toml").read_text(encoding="utf-8"))
    turns, talk = [], written["small_talk"]
    for number, (message, reply, *_) in enumerate(written["facts"]):
        turns += [(message, reply), *(talk[(3 * number + n) % len(talk)] for n in range(3))]
    listed = [{"message": message, "reply": reply} for message, reply in [*turns, *talk, *talk]]
    return [Dialogue(listed, [(fact[2 + wording], [fact[0]]) for fact in written["facts"]])]


def _locomo_dialogue(sample):
    conversation, turns, texts = sample["conversation"], [], {}
    for day in (key for key in conversation if re.fullmatch(r"session_\d+", key)):
        when = datetime.strptime(conversation[f"{day}_date_time"], "%I:%M %p on %d %B, %Y").replace(tzinfo=UTC)
        said = {
            it["dia_id"]: f"{it['speaker']}: {it['text']} {it.get('blip_caption', '')}".strip()
            for it in conversation[day]
        }
        texts |= said
        lines = [*said.values(), "(no reply)"]
        turns += [
            {"message": m, "reply": r, "created_at": when.isoformat()}
            for m, r in zip(lines[::2], lines[1::2], strict=False)
        ]
    asked = [
        (it["question"], [texts[e] for e in it["evidence"] if e in texts]) for it in sample["qa"] if it["category"] <= 4
    ]
    return Dialogue(turns, [(question, evidence) for question, evidence in asked if evidence])


def _published_beam(folder):
    batches = json.loads((folder / "chat.json").read_bytes())
    turns, said_by_user = [], {}
    for message in (it for batch in batches for exchange in batch["turns"] for it in exchange):
        text = message["content"].partition("->->")[0].strip()[:MAX_MESSAGE_CHARS]
        if message["role"] == "user":
            said_by_user[message["id"]] = text
            turns.append({"message": text, "reply": "(no reply)"})
        else:
            turns[-1]["reply"] = text
    kinds = json.loads((folder / "probing_questions" / "probing_questions.json").read_bytes())
    questions = [
        {"question": it["question"], "evidence": evidence}
        for listed in kinds.values()
        for it in listed
        if (
            evidence := [
                said_by_user[n] for n in dict.fromkeys(_ids(it.get("source_chat_ids", []))) if n in said_by_user
            ]
        )
    ]
    return {"turns": turns, "questions": questions}


def _ids(value):
    """The IDs are in a list, in lists of lists, or in lists under names."""
    if not isinstance(value, list | dict):
        return [value]
    return [n for it in (value.values() if isinstance(value, dict) else value) for n in _ids(it)]


def _stands_whole(evidence, prompt):
    return "".join(evidence.split()) in "".join(prompt.split())


def _share_of_sentences(message, prompt):
    prose = re.sub(r"```.*?(```|\Z)", "\n", message, flags=re.DOTALL)
    sentences = [it.strip() for it in re.split(r"(?<=[.!?])\s+|\n", prose) if it.strip()] or [message]
    return sum(len(it) for it in sentences if it in prompt) / sum(map(len, sentences))
