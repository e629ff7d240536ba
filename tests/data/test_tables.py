"""Reading labelled texts, however a spreadsheet saved them."""

import csv
import io
import json

import pytest
from tiny_models import make_tokenizer

from onnxtrain import OnnxTrainError
from onnxtrain.data.labelled import Labelled
from tests.data.test_formats import as_parquet

ROWS = [("café, red; green", "a"), ('what is "blue"\nplus red', "b c"), ("red", "7")]


def table(delimiter=",", header=("text", "label"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    tokenizer = make_tokenizer().backend_tokenizer

    def rows(content, name="data.csv", text=None, label=None, classes=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        options = {"text_column": text, "label_column": label, "classes": classes}
        data = Labelled(tmp_path / name, tokenizer, skip_bad_rows=False, **options)
        return [(tokenizer.decode(data[i].ids.tolist()), data[i].label) for i in range(len(data))]

    return rows


@pytest.mark.parametrize(
    "content",
    [
        *map(table, ",;\t|"),
        *(table().encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        table().replace("\n", "\r\n"),
        "Texts, by label\n\n" + table(";") + ";\n\n",
        "sep=;\n" + table(";"),
        table(header=(" Text ", "LABEL")),
        table(header=("what they wrote", "Category")),
        table(
            header=("", "label", "text", ""), rows=[(i, b, a, "") for i, (a, b) in enumerate(ROWS)]
        ),
        table(rows=[ROWS[0], ("text", "label"), *ROWS[1:]]),
    ],
    ids=range(14),
)
def test_a_table_saved_another_way_gives_the_same_rows(read, content):
    assert read(content) == ROWS


def test_json_lines_and_named_columns(read):
    lines = [{"Body": a, "text": "?", "kind of": 7.0 if b == "7" else b} for a, b in ROWS]
    assert read("\n".join(map(json.dumps, lines)), "data.jsonl", "body", "Kind Of") == ROWS


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (table() + "red, green,a\n", {}, "line 6: the row has 3 cells and the header 2"),
        (table() + "red\n", {}, 'line 6: "label" is empty'),
        (table() + '"red,a\nblue,b\n', {}, "line 6: the row's quotes do not pair up"),
        (table(), {"classes": ["a", "7"]}, 'line 3: no training row has the label "b c"'),
        (table(), {"label": "lable"}, 'no column "lable". Did you mean label'),
        (table(header=("x", "y")), {}, "no header that names a column to read: line 1 has x, y"),
        ("text,topic,class\nred,a,b\n", {}, "not clear which holds the label"),
        ("text,label,text\nred,a,b\n", {}, "two columns are called text"),
        ("text,label\n", {}, "no rows"),
    ],
)
def test_an_unclear_table_is_refused_with_its_cause(read, content, options, message):
    with pytest.raises(OnnxTrainError, match=message):
        read(content, **options)


def test_a_gap_among_numbered_labels_is_no_label(read):
    assert read(as_parquet([{"text": "red", "label": 1.0}]), "a.parquet") == [("red", "1")]
    with pytest.raises(OnnxTrainError, match='row 1: "label" is empty'):
        read(as_parquet([{"text": "red", "label": float("nan")}]), "a.parquet")
