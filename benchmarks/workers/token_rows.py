"""Rows as Transformers tokenizes them, with none of onnxtrain's code."""

import itertools
import json

IGNORED = -100


def read_rows(path, tokenizer, max_length=None, limit=None):
    """Each row's ids and labels. A chat is supervised on its answer and the end marker."""
    rows = []
    with path.open(encoding="utf-8") as lines:
        for fields in map(json.loads, itertools.islice(filter(str.strip, lines), limit)):
            if "text" in fields:
                ids = labels = tokenizer(fields["text"])["input_ids"]
            else:
                messages = fields["messages"]
                ids = tokenizer.apply_chat_template(messages)["input_ids"]
                asked = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
                start = len(asked["input_ids"])
                end = ids.index(tokenizer.eos_token_id, start)
                labels = [each if start <= i <= end else IGNORED for i, each in enumerate(ids)]
            rows.append((ids[:max_length], labels[:max_length]))
    return rows


def supervised(rows):
    return sum(label != IGNORED for _, labels in rows for label in labels[1:])
