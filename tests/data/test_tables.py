"""Reading labelled texts, however a spreadsheet saved them."""

import csv
import io
import json

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rows import reading
from tiny_models import make_tokenizer

from onnxtrain import OnnxTrainError
from onnxtrain.data.labelled import Labelled
from onnxtrain.data.labels import number_in
from onnxtrain.data.records import BadRowError
from tests.data.test_formats import as_parquet

ROWS = [("café, red; green", "a"), ('what is "blue"\nplus red', "b c"), ("red", "7")]


def table(delimiter=",", header=("text", "label"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    tokenizer = make_tokenizer().backend_tokenizer

    def rows(content, name="data.csv", text=None, label=None, classes=None, encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        options = reading(text_column=text, label_column=label, encoding=encoding)
        data = Labelled([tmp_path / name], tokenizer, options, classes)
        rows.notices = " ".join(data.notices)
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


_WORDS = [
    "red",
    "café",
    '"blue"',
    "5'",
    "a,b",
    "a;b",
    "a|b",
    "a\tb",
    "two\nlines",
    "007",
    "NA",
    " ",
]
_TEXTS = st.lists(st.sampled_from(_WORDS), min_size=1, max_size=4).map(" ".join).filter(str.strip)
_TABLES = st.lists(st.tuples(_TEXTS, st.sampled_from(["no", "01", "yes, sir"])), min_size=1)
_SEEDED = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def assert_reads_back(read, content, rows, name="data.csv"):
    """A TSV whose quotes could be text may be refused, or read with a notice."""
    try:
        found = read(content, name)
    except OnnxTrainError as error:
        assert "if its quotes are text" in str(error)
    else:
        assert found == rows


@given(
    _TABLES,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@_SEEDED
def test_what_csv_writes_reads_back(read, rows, delimiter, quoting, end, encoding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=end)
    writer.writerows([("text", "label"), *rows])
    assert_reads_back(read, text.getvalue().encode(encoding), rows)


@given(_TABLES, st.sampled_from([*",;\t|", "parquet"]))
@_SEEDED
def test_what_pyarrow_writes_reads_back(read, rows, form):
    columns = pyarrow.table(dict(zip(("text", "label"), zip(*rows, strict=True), strict=True)))
    if form == "parquet":
        pyarrow.parquet.write_table(columns, file := io.BytesIO())
    else:
        pyarrow.csv.write_csv(
            columns, file := io.BytesIO(), pyarrow.csv.WriteOptions(delimiter=form)
        )
    assert_reads_back(read, file.getvalue(), rows, "data.parquet" if form == "parquet" else "a.csv")


def test_quotes_in_a_tsv_with_no_quoting_are_text(read):
    rows = [('"Run" he said', "a"), ('a 5" nail', "b")]
    assert read("text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows), "a.tsv") == rows


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Поезд опаздывает уже на сорок минут, и никто ничего не объявляет"),
        ("cp932", "電車が四十分も遅れているのに、何の案内もありません"),
        ("cp1252", "Le train a déjà quarante minutes de retard, ça suffit"),
    ],
)
def test_an_encoding_that_is_not_unicode_is_told(read, encoding, text):
    rows = [(text, "late"), (text[:20], "other")]
    assert read(table(rows=rows).encode(encoding)) == rows
    assert "--encoding" in read.notices


def test_a_named_encoding_is_used(read):
    rows = [("Zażółć gęślą jaźń", "a")]
    assert read(table(rows=rows).encode("iso-8859-2"), encoding="iso-8859-2") == rows
    assert not read.notices


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("where is it,question\ngreat stuff,review\n", "header"),
        ("text,passage,label\nred,blue,a\n", "--pair-column"),
        ("text,label\nred,0.25\nblue,1\n", "a score"),
        ('text,label\nred,"[a, b]"\n', "a list of another form"),
        ("text,label\nred,a\nblue,b\ngreen,a|b\n", "several labels"),
    ],
)
def test_what_leaves_doubt_is_refused(read, content, message):
    with pytest.raises(OnnxTrainError, match=message):
        read(content)


@pytest.mark.parametrize("cell", ["['a', 'b c']", '["a","b c"]', "['a' 'b c']", "('a', 'b c')"])
def test_a_cell_may_hold_a_list_of_labels(read, cell):
    rows = [("red", cell), ("blue", "[]"), ("green", "a")]
    assert [label for _, label in read(table(rows=rows))] == [("a", "b c"), (), "a"]


def test_lists_of_zeros_and_ones_are_switches(read):
    rows = [("red", "[1, 0, 1]"), ("blue", "[0. 0. 0.]")]
    assert [label for _, label in read(table(rows=rows))] == [("0", "2"), ()]
    assert "a 0 or 1 for 3 classes" in read.notices


def test_a_number_is_read_only_where_it_leaves_no_doubt():
    assert [number_in(each, "a") for each in (3, " 0,5", "\u22121.5", "1e3")] == [
        3,
        0.5,
        -1.5,
        1000,
    ]
    for doubtful in ("1,234", "1.234,5", "(1.5)", "nan", "inf", True, None):
        with pytest.raises(BadRowError, match='"a" is'):
            number_in(doubtful, "a")


def test_a_column_that_is_not_read_is_counted(read):
    read("id,text,label,stars\n1,red,a,5\n2,blue,b,4\n")
    assert '2 rows with "stars"' in read.notices and '"id"' not in read.notices


def test_parquets_class_names_are_the_labels(read):
    features = {"label": {"_type": "ClassLabel", "names": ["calm", "angry"]}}
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    columns = pyarrow.table({"text": ["red", "blue"], "label": [1, 0]}, metadata=described)
    pyarrow.parquet.write_table(columns, file := io.BytesIO())
    assert read(file.getvalue(), "a.parquet") == [("red", "angry"), ("blue", "calm")]
