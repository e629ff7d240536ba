"""Every format and form of the same conversations gives the same rows."""

import csv
import datetime
import io
import json
import shutil
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import answers, reading
from tiny_models import CHATML, make_tokenizer

from onnxtrain import OnnxTrainError
from onnxtrain.data import json_stream
from onnxtrain.data.dataset import Dataset
from onnxtrain.data.records import LONGEST_ROW
from onnxtrain.data.templates import Template
from onnxtrain.data.tokenizer import Tokenizer
from onnxtrain.models import genai_tokens
from onnxtrain.tasks import decoder_task

TEXTS = [("be red", 'café, "red"', "blue;\ngreen"), ("be blue", "what is {red}", "[red]")]
ROLES, SPEAKERS = ("system", "user", "assistant"), ("system", "human", "gpt")
CALLS = "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"


def turns(texts, role="role", content="content", names=ROLES, wrap=lambda text: text):
    return [{role: name, content: wrap(text)} for name, text in zip(names, texts, strict=True)]


def in_parts(text):
    return [{"type": "text", "text": part} for part in (text[:2], text[2:])]


FORMS = {
    "openai": lambda t: {"messages": turns(t)},
    "content parts": lambda t: {"messages": turns(t, wrap=in_parts)},
    "sharegpt": lambda t: {"id": 7, "conversations": turns(t, "from", "value", SPEAKERS)},
    "a system key": lambda t: {"system": t[0], "messages": turns(t)[1:]},
    "alpaca": lambda t: {"system": t[0], "instruction": t[1], "input": "", "output": t[2]},
    "a prompt": lambda t: {"System": t[0], "Prompt": t[1], "Response": t[2]},
    "turns as a prompt": lambda t: {"prompt": turns(t)[:2], "completion": turns(t)[2:]},
}


def as_table(rows, delimiter):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(rows[0])
    writer.writerows([json.dumps(v) if type(v) is list else v for v in r.values()] for r in rows)
    return text.getvalue()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def as_lines(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


FORMATS = {
    "lines.json": as_lines,
    "array.json": json.dumps,
    "indented.json": lambda rows: json.dumps(rows, indent=2).encode("utf-16"),
    "objects.jsonl": lambda rows: as_lines(rows, indent=1),
    "lines.txt": as_lines,
    "table.csv": lambda rows: ("Our chats;;\r\n\r\n" + as_table(rows, ";")).encode("cp1252"),
    "table.txt": lambda rows: as_table(rows, "\t").encode("utf-16"),
    "rows.parquet": as_parquet,
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for name, template in {
        "plain": CHATML,
        "tools": CHATML.replace(" + '<|im_end|>", " }}" + CALLS + "{{ '<|im_end|>"),
        "no system": CHATML.replace("in messages", "in messages if message.role != 'system'"),
    }.items():
        make_tokenizer(template).save_pretrained(folder / name)
    today = datetime.date(2026, 1, 1)
    tokenizers = {each.name: Tokenizer(each, today) for each in folder.iterdir()}

    def dataset(content, name="rows.jsonl", template="plain"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        tokenizer = tokenizers[template]
        rows = Dataset([folder / name], tokenizer, reading(), 320)
        rows.text = lambda index: tokenizer.decode(rows[index].ids.tolist())
        rows.answers = lambda index: answers(tokenizer, rows[index])
        return rows

    return dataset


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("form", FORMS)
def test_the_same_rows(form, name, read, monkeypatch):
    monkeypatch.setattr("onnxtrain.data.formats._PEEK", 9)
    monkeypatch.setattr(json_stream, "_CHUNK", 5)
    clean = read(as_lines(map(FORMS["openai"], TEXTS)))
    assert clean.answers(1) == ["[red]<|im_end|>"]
    assert read(FORMATS[name](list(map(FORMS[form], TEXTS))), name).fingerprint == clean.fingerprint


def test_alpaca_joins_its_input_and_keeps_its_history(read):
    row = {"instruction": "add", "input": "red", "output": "blue", "history": [["a", "b"]]}
    rows = read(as_lines([row | {"text": "the same, formatted"}]))
    assert "user\nadd\n\nred<" in rows.text(0) and rows.answers(0) == [
        "b<|im_end|>",
        "blue<|im_end|>",
    ]


def test_tool_turns_and_turns_of_no_weight(read):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        *turns(["red", "green"], names=ROLES[1:]),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        *turns(["3", "blue"], names=["tool", "assistant"]),
    ]
    messages[1]["weight"] = 0
    rows = read(as_lines([{"messages": messages}]), template="tools")
    assert rows.answers(0) == ['{"name": "f", "arguments": {"a": 1}}<|im_end|>', "blue<|im_end|>"]
    with pytest.raises(OnnxTrainError, match="template leaves out tool calls"):
        read(as_lines([{"messages": messages}]))
    with pytest.raises(OnnxTrainError, match="template leaves out a system turn"):
        read(as_lines([FORMS["openai"](TEXTS[0])]), template="no system")


def test_plain_text_has_a_row_for_each_line(read):
    lines = ["[1] red, text, blue", "{green}", "café"]
    rows = read("\r\n\r\n".join(lines).encode("cp1252"), "book.txt")
    assert rows.fingerprint == read(as_lines({"text": line} for line in lines)).fingerprint
    assert "read as plain text" in rows.notices[-1]


GOOD = '{"text": "red"}'
IMAGE = {"messages": turns(["", "", "red"], wrap=lambda text: text or [{"type": "image_url"}])}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", f'[\n{GOOD},\n\n{{"text":\n7}}]', 'line 4: "text" is not a string'),
        ("a.json", f'[{GOOD},\n{{"text":\n red}}]', "line 3: this is not valid JSON"),
        ("a.json", f"[{GOOD},\n{GOOD}", "line 2: the array has no end"),
        ("a.json", f'[{GOOD},\n{{"text": "{"x" * 3 * LONGEST_ROW}"}}]', "line 2: .* 4,000,000"),
        ("a.json", '[{"a":' + "[" * 99_999, "nesting is deeper than 64"),
        ("a.jsonl", '{"text": "red", "a": ' + "[" * 70 + "]" * 70 + "}", "deeper than 64"),
        ("a.jsonl", GOOD + "\n" + "x" * 2 * LONGEST_ROW, "line 2: .* 4,000,000 characters"),
        ("a.jsonl", '{"text": "red", "text": "blue"}', "one key twice"),
        ("a.jsonl", '{"text": NaN}', '"text" is missing'),
        ("a.jsonl", json.dumps(IMAGE), 'message 1, a part of the content is "image_url"'),
        ("a.parquet", as_parquet([{"text": "red"}, {"text": " "}]), 'row 2: "text" is empty'),
        ("a.parquet", as_parquet([{"text": "red"}])[:-9], "cannot be read as Parquet"),
        ("a.json", f"```json\n[{GOOD}]\n```", "line 1: JSON has no comments and no Markdown"),
        ("a.xlsx", b"PK\x03\x04", "Save the sheet as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_fault_is_named_with_its_place(name, content, message, read):
    with pytest.raises(OnnxTrainError, match=f"{name}.*{message}"):
        read(content, name)


@given(
    st.sampled_from(list(FORMS)),
    st.sampled_from([name for name in FORMATS if name != "rows.parquet"]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=2)), max_size=3),
)
@settings(max_examples=600, derandomize=True, deadline=None, database=None)
def test_a_damaged_file_gives_rows_or_a_clear_error(read, form, name, edits):
    content = FORMATS[name](list(map(FORMS[form], TEXTS)))
    content = bytearray(content if isinstance(content, bytes) else content.encode())
    for place, length, new in edits:
        content[(start := int(place * len(content))) : start + length] = new
    try:
        assert read(bytes(content), name)[0].supervised.any()
    except OnnxTrainError as error:
        assert name in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lines.json", "array.json", "rows.parquet"])
def test_rows_are_not_held_as_objects(name, read, tmp_path):
    def peak(count):
        content = FORMATS[name]([{"text": f"what is red {n}"} for n in range(count)])
        content = content if isinstance(content, bytes) else content.encode()
        tracemalloc.start()
        assert len(read(content, name)) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(16_000) - peak(6_000) < 10_000 * 49  # The size of an empty string.


def test_a_folder_has_its_own_validation_rows(finetune, cli, chat_file, tmp_path):
    rows, folder = list(map(json.loads, chat_file.read_text().splitlines())), tmp_path / "set"
    (folder / "data").mkdir(parents=True)
    assert "no file named like train.jsonl" in finetune("--data", folder, fails=True).err
    for name, part in {"train-0": rows[:9], "train-1": rows[9:17], "validation": rows[17:]}.items():
        (folder / f"data/{name}.parquet").write_bytes(as_parquet(part))
    plan = json.loads(finetune("--data", folder, "--dry-run", "--json").out)
    assert (plan["train_rows"], plan["valid_rows"]) == (17, 3)
    finetune("--data", folder, "--steps", 1)
    assert json.loads(cli("evaluate", tmp_path / "run", "--json").out)["rows"] == 3
    (folder / "Train.csv").write_text("text\nred")
    assert "not clear which" in finetune("--data", folder, output="other", fails=True).err


def test_fields_that_reach_no_token_are_counted(read):
    chat = FORMS["openai"](TEXTS[0])
    chat["messages"][1]["mood"] = "curious"
    rows = read(as_lines([chat | {"id": 1, "rating": 5}, chat | {"tools": [{"name": "f"}]}]))
    said = " ".join(rows.notices)
    assert '2 rows with "mood"' in said and '1 row with "rating"' in said
    assert '1 row with "tools"' in said and '"id"' not in said


def test_a_rejected_answer_is_not_taught(read):
    rows = read(
        as_lines({"question": "red", "answer": a, "kto_tag": a < "g"} for a in ("blue", "no"))
    )
    assert len(rows) == 1 and rows.answers(0) == ["blue<|im_end|>"]
    assert "1 row skipped" in rows.notices[0]


def test_a_long_chat_takes_work_in_step_with_its_turns(read, monkeypatch):
    rendered, render = [], Template.render

    def counted(template, messages, *others, **options):
        rendered.append(len(messages))
        return render(template, messages, *others, **options)

    def work(count):
        rendered.clear()
        read(as_lines([{"messages": turns(["a<", "b<"] * count, names=ROLES[1:] * count)}]))
        return sum(rendered)

    monkeypatch.setattr(Template, "render", counted)
    assert work(200) <= 2.1 * work(100)


def test_the_export_stops_where_it_was_taught_to(built, finetune, cli, tmp_path):
    base = shutil.copytree(built(), tmp_path / "base")
    (base / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", "<|pad|>"))
    finetune("--steps", 1, model=base)
    cli("export", tmp_path / "run", "--format", "merged")
    for folder in (tmp_path / "run/model", tmp_path / "run/merged"):
        genai = json.loads((folder / "genai_config.json").read_text())["model"]
        generation = json.loads((folder / "generation_config.json").read_text())
        assert genai["eos_token_id"] == generation["eos_token_id"] == [2, 0]


def test_tokens_that_genai_would_not_feed_are_reported(built, finetune, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_task, "genai_tokens", genai_tokens)
    assert "genai" not in finetune("--dry-run").err
    base = shutil.copytree(built(), tmp_path / "base")
    saved = json.loads((base / "tokenizer.json").read_text())
    saved["pre_tokenizer"]["add_prefix_space"] = True  # genai takes no notice of it.
    (base / "tokenizer.json").write_text(json.dumps(saved))
    assert "genai splits 20 of the first 20 rows" in finetune("--dry-run", model=base).err


def test_a_stray_zero_byte_does_not_make_a_file_utf16(read):
    rows = read("text,id\ncafé,1\nre\0d,2\nblue,3\n", "rows.csv")
    assert len(rows) == 3 and rows.text(0).startswith("café")
