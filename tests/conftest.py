import functools
import json
import logging

import pytest

import tiny_models

logging.disable(logging.INFO)  # The builder logs every node that it quantizes.


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The Transformers folder of a family."""

    @functools.cache
    def folder(family):
        return tiny_models.save_original(family, tmp_path_factory.mktemp(family))

    return folder


@pytest.fixture(scope="session")
def built(tmp_path_factory, original):
    """The genai folder of a family, at a precision and with the builder's options."""

    @functools.cache
    def folder(family="llama", precision="int4", *options):
        target = tmp_path_factory.mktemp(f"{family}-{precision}")
        return tiny_models.build(original(family), target, precision, options)

    return folder


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    """Twenty conversations of uneven lengths."""
    path = tmp_path_factory.mktemp("data") / "chat.jsonl"
    colours = ["red", "green", "blue"]
    with path.open("w") as file:
        for number in range(20):
            question = {"role": "user", "content": f"what is the colour of {number}"}
            answer = {"role": "assistant", "content": " ".join(colours[: number % 3 + 1])}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return path
