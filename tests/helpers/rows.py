"""Reading rows as a run would."""

import dataclasses
import datetime

import numpy as np

from onnxtrain.data.corpus import Reading
from onnxtrain.data.examples import Mapped, draft_of
from onnxtrain.data.tokenizer import encode

TODAY = datetime.date(2026, 1, 1)


def reading(**options):
    unset = dict.fromkeys(each.name for each in dataclasses.fields(Reading))
    usual = {"data": "", "seed": 0, "skip_bad_rows": False, "max_length": 999, "today": TODAY}
    return Reading(**unset | usual | options)


def row_of(tokenizer, **fields):
    draft = draft_of(fields, tokenizer, Mapped())
    return tokenizer.row(draft, encode(tokenizer.backend, [draft.text], special=False)[0])[0]


def answers(tokenizer, row):
    runs = np.split(np.arange(len(row.ids)), np.flatnonzero(np.diff(row.supervised)) + 1)
    return [tokenizer.decode(row.ids[run].tolist()) for run in runs if row.supervised[run[0]]]
