"""Data files made from the chats, and from Banking77."""

import collections
import csv
import itertools
import json
import random
import string

_ROWS, _WORDS = 16, 4096


def write_plain(chats, target):
    """Rows of the answers run together, each long enough for any `--max-length` used here.

    Each starts with a letter of its own, so that no two share a prefix under any tokenizer.
    """
    with chats.open(encoding="utf-8") as lines:
        answers = (json.loads(line)["messages"][-1]["content"] for line in lines if line.strip())
        words = itertools.cycle(word for answer in answers for word in answer.split())
        with target.open("w") as file:
            for letter in string.ascii_uppercase[:_ROWS]:
                text = " ".join([f"{letter}.", *itertools.islice(words, _WORDS)])
                print(json.dumps({"text": text}), file=file)


def write_tenfold(chats, target):
    with target.open("wb") as file:
        for _ in range(10):
            with chats.open("rb") as lines:
                file.writelines(line.rstrip() + b"\n" for line in lines)


def write_preferences(chats, target):
    """Each answer in lower case is preferred to the answer as it is."""
    rows = [
        {
            "prompt": [asked],
            "chosen": [answer | {"content": answer["content"].lower()}],
            "rejected": [answer],
        }
        for asked, answer in (row["messages"] for row in read_lines(chats))
    ]
    write_lines(rows, target)


def write_related(banking, target):
    """Each query, with another of the same intent as its positive."""
    intents, draws = collections.defaultdict(list), random.Random(0)
    for text, intent in read_intents(banking):
        intents[intent].append(text)
    rows = []
    for own in intents.values():
        draws.shuffle(own)
        rows += [{"anchor": a, "positive": b} for a, b in zip(own[::2], own[1::2], strict=False)]
    draws.shuffle(rows)
    write_lines(rows, target)


def read_intents(banking):
    with banking.open(encoding="utf-8", newline="") as file:
        return [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]


def read_lines(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def write_lines(rows, target):
    target.write_text("".join(json.dumps(row) + "\n" for row in rows))
