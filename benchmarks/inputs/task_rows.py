"""Real rows for each text task of an encoder: some to train on, and others to score."""

import random
import re

from benchmarks.inputs.texts import read_intents, read_lines, write_related

_ATTRIBUTE = re.compile(r"([a-zA-Z][\w ]*)\[(.*?)\]")
_TRAINED = 1200


def embed(data, scratch):
    """The rows to score are Banking77's test queries, with their intents."""
    write_related(data / "banking77/train.csv", scratch / "related.jsonl")
    return read_lines(scratch / "related.jsonl")[:2000], read_intents(data / "banking77/test.csv")


def tag(data, scratch):
    def sentences(name):
        text = (data / f"wnut17/{name}.conll").read_text(encoding="utf-8").strip()
        parts = ([line.split("\t") for line in s.split("\n")] for s in re.split(r"\n\t?\n", text))
        return [{"tokens": [w for w, _ in s], "tags": [t for _, t in s]} for s in parts]

    return sentences("train"), sentences("valid")


def pairs(data, scratch):
    """Whether a text describes some facts. In half of the rows, one of them is changed."""
    described, draws, rows = _described(data), random.Random(0), []
    known = sorted({fact for facts, _ in described for fact in facts.items()})
    for number, (facts, text) in enumerate(described):
        others = [(name, value) for name, value in known if facts.get(name, value) != value]
        stated = facts | dict([draws.choice(others)] * (number % 2))
        query = ", ".join(f"{name}: {value}" for name, value in stated.items())
        rows.append({"query": query, "passage": text, "label": 1 - number % 2})
    return rows[:_TRAINED], rows[_TRAINED:]


def lists(data, scratch):
    """Which kinds of fact a text gives."""
    rows = [
        {"text": text, "labels": sorted(facts.keys() - {"name"})}
        for facts, text in _described(data)
    ]
    return rows[:_TRAINED], rows[_TRAINED:]


def regress(data, scratch):
    """How many facts a text gives."""
    rows = [{"text": text, "score": len(facts)} for facts, text in _described(data)]
    return rows[:_TRAINED], rows[_TRAINED:]


def _described(data):
    chats = (row["messages"] for row in read_lines(data / "e2e/train.jsonl"))
    return [(dict(_ATTRIBUTE.findall(a["content"])), b["content"]) for a, b in chats]
