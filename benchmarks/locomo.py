"""Reads LoCoMo's conversations as turns. docs/internals/benchmarks.md says where to get the data."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path


@dataclass(frozen=True)
class Dialogue:
    turns: list[dict]
    questions: list[tuple[str, list[str]]]  # each with the texts of its evidence


def read(path):
    return [_dialogue(sample) for sample in json.loads(Path(path).read_bytes())]


def _dialogue(sample):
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
