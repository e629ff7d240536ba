"""Which task some rows are for, and how tagged and related texts are read."""

import json

import pytest
from encoders import bert_tokenizer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rows import reading
from tiny_models import make_tokenizer

from onnxtrain import OnnxTrainError
from onnxtrain.data.related import RelatedTexts
from onnxtrain.data.tagged import Tagged, Words
from onnxtrain.tasks.detection import detected_task


class Folder:
    def __init__(self, kind):
        self.kind = kind


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "content", "task"),
    [
        ("a.csv", "text,label\nred,1\nblue,2\n", "classify"),
        ("a.csv", "text,label\n" + "red,1.1\nblue,1.2\n" * 9, "classify"),
        ("a.csv", "text,label\nred,0.5\n" + "".join(f"a,{n}\n" for n in range(20)), "classify"),
        ("a.csv", "text,label\nred,0.25\nblue,1\ngreen,0.5\n", "regress"),
        ("a.csv", "sentence1;sentence2;score\n" + "a;b;0,5\n" * 9, "regress"),
        ("a.csv", "text,intent,score\nred,a,0.5\nblue,b,0.25\n", "classify"),
        ("a.csv", "question,pos,category\nred,ADJ,a\n", "classify"),
        ("a.csv", "text,words,labels\nred,1,a\n", "classify"),
        ("a.csv", "Anchor,Positive\na,b\n", "embed"),
        ("a.csv", "query,passage\na,b\n", "classify"),
        ("a.jsonl", lines({"tokens": ["a"], "ner_tags": [0]}), "tag"),
        ("a.jsonl", lines({"tokens": ["a"], "tags": ["O"], "text": "a", "label": 1}), "classify"),
        ("a.conll", "a DET\n", "tag"),
        ("a.txt", "-DOCSTART- -X- O\n\nred JJ B-a\nsky NN O\n", "tag"),
        ("a.tsv", "text\tlabel\nred\tO\nblue\tB-a\n", "classify"),
        ("a.jsonl", lines({"prompt": "a", "chosen": "b", "rejected": "c"}), "preference"),
        ("a.jsonl", lines({"messages": [], "chosen": "b", "rejected": "c"}), "causal-lm"),
        ("a.txt", "Plain text.\n", "causal-lm"),
    ],
)
def test_only_rows_that_leave_no_doubt_choose_the_task(name, content, task, tmp_path):
    (path := tmp_path / name).write_text(content)
    folder, notices = Folder("decoder" if task in ("preference", "causal-lm") else "encoder"), []
    assert detected_task(folder, path, {}, None, notices.append) == task
    assert bool(notices) == (task not in ("classify", "causal-lm") or "chosen" in content)


@pytest.fixture
def tagged(tmp_path):
    def read(content, name="a.conll", tokenizer=bert_tokenizer, length=99, classes=None):
        (tmp_path / name).write_bytes(content.encode())
        (backend := tokenizer().backend_tokenizer).enable_truncation(length)
        data = Tagged([tmp_path / name], Words(backend, reading()), reading(), classes)
        read.notices, rows = " ".join(data.notices), [data[index] for index in range(len(data))]
        return [([backend.id_to_token(i) for i in row.ids[row.starts]], row.tags) for row in rows]

    return read


@settings(derandomize=True, max_examples=40, suppress_health_check=list(HealthCheck), deadline=None)
@given(
    st.lists(
        st.lists(
            st.tuples(st.sampled_from(["red", ",", "sky"]), st.sampled_from(["O", "B-a"])),
            min_size=1,
        ),
        min_size=1,
    ),
    st.sampled_from(["\t", " ", " NN  I-NP "]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\t", "\n"]),
    st.sampled_from(["", "\ufeff", "-DOCSTART- -X- O\n\n", "# id = 1\n"]),
)
def test_conll_reads_however_it_is_spaced(tagged, sentences, gap, end, blank, start):
    text = start + f"{blank}\n".join("".join(f"{w}{gap}{t}\n" for w, t in s) for s in sentences)
    expected = [tuple(map(list, zip(*each, strict=True))) for each in sentences]
    assert tagged(text.replace("\n", end)) == expected


def test_other_forms_of_tagged_rows_read_alike(tagged):
    expected = [(["red", "sky"], ["ADJ", "NOUN"])]
    universal = "# text = a\n1-2\tx" + "\t_" * 8 + "\n1\tredish\tred\tADJ" + "\t_" * 6
    assert tagged(universal + "\n2\tsky\tsky\tNOUN" + "\t_" * 6, "a.conllu") == expected
    assert tagged("tokens,tags\n\"['red', 'sky']\",ADJ NOUN\n", "a.csv") == expected
    assert tagged("red ADJ\nblue NOUN\n", tokenizer=make_tokenizer)[0][0][1].startswith("Ġ")


def test_no_word_is_lost_in_silence(tagged):
    assert tagged("red a\n\u200b b\nsky c\n") == [(["red", "sky"], ["a", "c"])]
    assert "a word that has no token" in tagged.notices
    assert tagged("red a\nred b\nsky c\n", length=4) == [(["red", "red"], ["a", "b"])]
    assert "1 row truncated to 4 tokens" in tagged.notices
    for content, name, message in [
        ("red a\n\nred a\nsky\n", "a.conll", "line 3: line 4 has fewer columns"),
        (lines({"tokens": ["a"], "tags": ["a", "a"]}), "a.jsonl", "line 1: it has 1 words and 2"),
        ("red b\n", "a.conll", 'no training row has the tag "b"'),
    ]:
        with pytest.raises(OnnxTrainError, match=message):
            tagged(content, name, classes=["a"])


def test_related_texts_may_have_any_number_of_negatives(tmp_path):
    def read(*rows):
        (path := tmp_path / "a.jsonl").write_text(lines(*rows))
        return RelatedTexts([path], bert_tokenizer().backend_tokenizer, reading(), lambda t, _: t)

    data = read(
        {"anchor": "a", "positive": "a", "negative": None},
        {"query": "a", "pos": ["a", "red"], "neg": ["a", "a", "a"]},
        {"anchor": "a", "positive": "a", "negative_1": "a", "negative_2": "a"},
    )
    assert [len(data[index].texts) for index in range(3)] == [2, 5, 4]
    assert 'several texts in "pos"' in data.notices[0]
    with pytest.raises(OnnxTrainError, match="do not belong together"):
        read({"anchor": "a", "positive": "a", "label": 0})
