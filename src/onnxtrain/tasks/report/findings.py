"""What the deployed model does with a few rows, on the stock runtime."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxtrain import machine
from onnxtrain.graph import mapping
from onnxtrain.runtime.plan import show_bytes
from onnxtrain.runtime.session import shrink_arena
from onnxtrain.tasks.classify.encoder import Encoder
from onnxtrain.tasks.classify.task import classes_of, shipped_logits
from onnxtrain.tasks.corpus import Selection
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.language.generate import Generator
from onnxtrain.tasks.model_folder import ModelFolder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings

ANSWER_TOKENS = 64
_PROMPTS, _LOOKED_AT, _OPENING = 3, 20, 24
_MOST_SCORED, _CONFUSIONS = 2000, 12
_BYTES_PER_BYTE, _WORKING_BYTES = 1.4, 150 * 10**6
"""What the stock runtime takes for a model's files, and beyond them."""


@dataclass(frozen=True)
class Findings:
    held_out: bool = True
    answers: list[dict[str, str]] = field(default_factory=list)
    scored: int = 0
    wrong: int = 0
    confusions: list[tuple[str, str, int]] = field(default_factory=list)
    """The true label, the predicted one, and how often."""
    left_out: str | None = None
    """Why there are none."""


def find(
    settings: Settings,
    base: ModelFolder,
    tuned: ModelFolder,
    rows: Selection[Any],
    observer: Observer,
    *,
    held_out: bool,
) -> Findings:
    shrink_arena()
    mapping.release()
    stored = sum(file.stat().st_size for file in tuned.graph.parent.iterdir())
    need, held = _BYTES_PER_BYTE * stored + _WORKING_BYTES, machine.resident_bytes()
    if held + need > (settings.max_memory or held + machine.free_bytes()):
        return Findings(left_out=f"that takes about {show_bytes(held + need)} of memory")
    if settings.task == "classify":
        return _confusions(Encoder(tuned), rows, observer, held_out)
    return Findings(held_out, _answers(base, tuned, rows))


def _answers(base: ModelFolder, tuned: ModelFolder, rows: Selection[Any]) -> list[dict[str, str]]:
    examples = {}
    for row in map(rows.__getitem__, range(min(len(rows), _LOOKED_AT))):
        start = int(row.supervised.argmax())
        if row.supervised[1:].all():  # Plain text, which the models go on with.
            start = max(1, min(_OPENING, len(row.ids) // 2))
        length = int(np.append(row.supervised[start:], False).argmin())
        examples[tuple(row.ids[:start].tolist())] = row.ids[start : start + length].tolist()
    prompts = sorted(examples, key=len)[:_PROMPTS]
    generators = {"before": Generator(Decoder(base)), "after": Generator(Decoder(tuned))}
    decode = generators["after"].decode
    columns = {
        "prompt": list(map(decode, prompts)),
        "expected": [decode(examples[each][: 4 * ANSWER_TOKENS]) for each in prompts],
        **{name: each.continuations(prompts, ANSWER_TOKENS) for name, each in generators.items()},
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _confusions(
    encoder: Encoder, rows: Selection[Any], observer: Observer, held_out: bool
) -> Findings:
    spread = Selection(rows.dataset, rows.indices[:: -(-len(rows) // _MOST_SCORED)])
    classes, pairs = classes_of(encoder), Counter[tuple[str, str]]()
    for logits, labels in shipped_logits(encoder, spread, observer):
        guesses = zip(labels, logits.argmax(-1), strict=True)
        pairs.update((classes[true], classes[guess]) for true, guess in guesses if true != guess)
    commonest = [(*pair, count) for pair, count in pairs.most_common(_CONFUSIONS)]
    return Findings(held_out, scored=len(spread), wrong=pairs.total(), confusions=commonest)
