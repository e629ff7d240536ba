"""Data files made from the chats."""

import itertools
import json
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
