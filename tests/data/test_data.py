"""Reading data files, and choosing each step's rows."""

import datetime
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import reading

from onnxtrain import OnnxTrainError
from onnxtrain.data.batches import Batches, hold_out
from onnxtrain.data.dataset import Dataset
from onnxtrain.data.tokenizer import Tokenizer

ROWS = [
    {"prompt": "café", "completion": "red\u2028blue"},
    {"text": "what is red"},
    {"messages": [{"role": "user", "content": "red"}, {"role": "assistant", "content": "blue"}]},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(scope="module")
def read(built, tmp_path_factory):
    tokenizer = Tokenizer(built(), datetime.date(2026, 1, 1))
    path = tmp_path_factory.mktemp("rows") / "train.jsonl"

    def dataset(content, max_length=128, skip=False):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Dataset([path], tokenizer, reading(max_length=max_length, skip_bad_rows=skip), 320)

    return dataset


@pytest.mark.parametrize(
    "content",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n  \n")),
        CLEAN.rstrip(),
        CLEAN.replace('"prompt"', '" Prompt"').replace('"user"', '"User"'),
        CLEAN.replace('{"text"', '{"messages": null, "id": 7, "text"'),
    ],
    ids=range(11),
)
def test_a_file_saved_another_way_gives_the_same_rows(read, content):
    assert read(content).fingerprint == read(CLEAN).fingerprint


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "red"', "not valid JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b"[" * 100_000, "nesting"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"riddle": "red"}', "has riddle, but it needs"),
        (b'{"prompt": "red"}', '"completion" is missing'),
        (b'{"prompt": "red", "completion": 4}', '"completion" is not a string'),
        (b'{"text": " "}', '"text" is empty'),
        (b'{"messages": "red"}', "not a list of objects"),
        (b'{"messages": [{"role": "user", "content": "red"}]}', "no assistant turn"),
        (b'{"messages": [{"role": "bot", "content": "red"}]}', 'message 1 has the role "bot"'),
        (b'{"messages": [{"role": "assistant"}]}', 'in message 1, "content" is missing'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_line_or_counted(read, line, message):
    content = CLEAN.encode() + b"\n" + line
    with pytest.raises(
        OnnxTrainError, match=rf"train\.jsonl, line 5: .*{message}.*--skip-bad-rows"
    ):
        read(content)
    skipped = read(content, skip=True)
    assert len(skipped) == 3
    assert "1 row skipped as bad (line 5)" in skipped.notices[0]


def test_truncated_rows_and_rows_left_without_a_target_are_counted(read):
    dataset = read(CLEAN, max_length=3)
    assert len(dataset) == 1
    assert dataset[0].supervised.tolist() == [False, True, True]
    assert "1 row truncated to 3 tokens" in dataset.notices[0]
    assert "2 rows skipped, with no answer in the first 3 tokens" in dataset.notices[1]
    with pytest.raises(OnnxTrainError, match="no rows to learn from"):
        read("\n")


_KEYS = st.sampled_from(["messages", "role", "content", "prompt", "completion", "text", "tools"])
_JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.sampled_from(["user", "assistant"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
)


@given(st.binary(max_size=12) | _JSON.map(lambda value: json.dumps(value).encode()))
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
def test_any_file_gives_rows_or_a_clear_error(read, content):
    try:
        assert read(content)[0].supervised.any()
    except OnnxTrainError as error:
        assert "train.jsonl" in str(error)


@given(st.integers(1, 60), st.integers(1, 9), st.integers(0, 5))
@settings(max_examples=40, derandomize=True, database=None)
def test_each_epoch_has_every_training_row_once(count, size, seed):
    kept, held = hold_out(count, seed)
    assert sorted([*kept, *held]) == list(range(count))
    batches = Batches(kept, size, seed)
    for epoch in (1, 0):
        steps = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch)
        assert sorted(row for step in steps for row in batches[step]) == kept.tolist()


def test_the_order_follows_the_seed_and_the_epoch():
    rows = np.arange(30)
    assert Batches(rows, 30, None)[1] == rows.tolist()
    orders = [Batches(rows, 30, seed)[epoch] for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, orders))) == 4
