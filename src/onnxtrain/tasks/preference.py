"""Preferring one answer to another, by DPO.

The program gives each answer's summed cross-entropy. The loss is a function of two such sums and
of the reference model's, so its gradient is only a weight for each answer's tokens.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.data.corpus import Progress, Selection
from onnxtrain.data.preferences import SIDES, Pair, Preferences
from onnxtrain.data.tokenizer import Row
from onnxtrain.graph.storage import Array
from onnxtrain.losses.cross_entropy import GROUPS, LOSS, targets
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.decoder_graph import PLACES
from onnxtrain.passes import modes
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.ruler import Extent
from onnxtrain.runtime.weights import Weight
from onnxtrain.tasks.decoder_task import DecoderTask
from onnxtrain.tasks.task import Defaults, Peek
from onnxtrain.training.step import ROWS, Look, Strategy

_SUPERVISED = ("messages", "completion", "response", "output", "answer", "solution", "text")


class Preference(DecoderTask[Pair]):
    options = ("prompt_column", "chat_template", "beta")
    metrics: Sequence[str] = ("loss", "reward_margin", "reward_accuracy")
    rounding_metric = "chosen_loss"
    scored_together = 8

    @staticmethod
    def defaults(model: Decoder) -> Defaults:
        return replace(DecoderTask.defaults(model), beta=0.1)

    @staticmethod
    def recognises(peek: Peek) -> bool:
        named = peek.named.keys() & {"text_column", "completion_column"}
        return peek.has(SIDES[:1], SIDES[1:]) and not named and not peek.has(_SUPERVISED)

    def read(self, files: list[Path], progress: Progress) -> Preferences:
        tokenizer, sees = self.model.tokenizer(self.reading.today), self.model.sees_images
        reading, vocabulary = self.reading, self.vocabulary
        return Preferences(files, tokenizer, reading, vocabulary, progress, sees_images=sees)

    def build(self) -> Network:
        if self.recipe.trains and modes.has_modes(self.model.model().graph):
            self.observer.notify(
                "The model has dropout of its own, which adds noise to DPO's reference. "
                "Export it in evaluation mode."
            )
        return super().build()

    def sequence_of(self, row: Pair) -> Row:
        return row.answers[0]

    def first_row(self) -> dict[str, Any]:
        first, rejected = super().first_row(), self.corpus.train[0].answers[1]
        text = self.model.tokenizer(self.reading.today).decode(
            rejected.ids[rejected.supervised].tolist()
        )
        first["pieces"] += [
            {"text": "\nRejected: ", "supervised": False},
            {"text": text, "supervised": True},
        ]
        return first | {"rejected_ids": rejected.ids.tolist()}

    @property
    def remembered(self) -> dict[str, Array]:
        return {name: each.references for name, each in self._datasets.items()}

    def prepared(self, rows: Sequence[Pair], strategy: Strategy, look: Look) -> list[Pair]:
        if self.recipe.trainable and not self.is_trial:
            self._remember_all(strategy)
        self._remember(rows, look)
        apart = [pair for pair in rows if not self._batcher.can_bundle(pair.answers)]
        known = dict(zip(map(id, apart), look(apart), strict=True)) if apart else {}
        return [replace(pair, policy=known.get(id(pair))) for pair in rows]

    def micro_batches(self, rows: Sequence[Pair], training: bool) -> Iterator[Feeds]:
        owners = {id(row): (pair, side) for pair in rows for side, row in enumerate(pair.answers)}
        bundles: list[list[Row]] = []
        for pair in rows:
            together = self._batcher.can_bundle(pair.answers)
            bundles += [pair.answers] if together else [[row] for row in pair.answers]
        for part in self._batcher.of_bundles(bundles, self.micro_batch_tokens):
            feeds, places, labels = self._labelled(part)
            groups = np.repeat(np.arange(len(part)), [row.supervised.sum() for row in part])
            feeds |= {PLACES: places, GROUPS: groups} | targets(labels, np.ones(len(labels)), 0)
            own: Any = {ROWS: [owners[id(row)] for row in part]}
            yield feeds | own | (self._adapters_off if rows[0].without_adapters else {})

    def largest(self, most_tokens: int) -> Sequence[Extent]:
        longest, batcher = self.corpus.longest, self._batcher
        tokens = max(each.most_distinct for each in self._datasets.values())
        pair = Extent(2, longest, tokens if batcher.unpads else 2 * longest)
        others = batcher.largest(most_tokens, 2 * self.recipe.batch_size, longest)
        return others if batcher.one_row else [pair, *others]

    def results(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Iterator[tuple[Pair, Array]]:
        for (pair, side), loss in zip(feeds[ROWS], outputs[LOSS], strict=True):
            yield pair, np.where(np.arange(2) == side, float(loss), 0)

    def result_size(self, row: Pair) -> int:
        return len(SIDES)

    def tally(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Sequence[float]:
        margins, sides = self._margins(feeds, outputs)
        return _sums(margins[sides == 0])

    def seeds(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Feeds:
        margins, sides = self._margins(feeds, outputs)
        weights = self._beta * np.exp(-np.logaddexp(0, margins)) * (1 - 2 * sides)
        return {LOSS: weights.astype(np.float32)}

    def evaluate(self, rows: Selection[Pair], activity: str = "Scoring") -> dict[str, Any]:
        """The first model to score these rows is their reference."""
        strategy = Strategy()
        strategy.learner, strategy.network = self, self.network
        sums, losses, tokens = np.zeros(len(self.metrics)), np.zeros(2), np.zeros(2)
        for group in rows.groups(self.scored_together, activity, self.observer):
            found = strategy.look(group)
            for pair, own in zip(group, found, strict=True):
                np.copyto(pair.reference, own, where=np.isnan(pair.reference))
                tokens += [row.supervised.sum() for row in pair.answers]
            sums += _sums(np.array(list(map(self._margin, group, found))))
            losses += np.sum(found, 0)
        names = [*self.metrics, *(f"{side}_loss" for side in SIDES)]
        return dict(zip(names, map(float, [*sums / len(rows), *losses / tokens]), strict=True))

    @property
    def _beta(self) -> float:
        assert self.recipe.beta
        return self.recipe.beta

    @property
    def _datasets(self) -> dict[str, Any]:
        """Rows that are held out belong to the training rows' dataset."""
        train, valid = self.corpus.train, self.corpus.valid
        own = {"valid": valid.dataset} if valid and valid.dataset is not train.dataset else {}
        return {"train": train.dataset} | own

    @functools.cached_property
    def _adapters_off(self) -> dict[str, Any]:
        """Feeds stand in for parameters of the same name, which so stay as they are."""
        zeros = functools.cache(lambda shape: Weight(ir.Tensor(np.zeros(shape, np.float32))))
        adapters = self.network.tuning.adapters.values()
        return {each.b: zeros((each.part.end - each.part.start, each.rank)) for each in adapters}

    def _remember(self, rows: Sequence[Pair], look: Look) -> None:
        """In the arithmetic of the pass that needs them, so that the first loss is ln 2."""
        new = [replace(p, without_adapters=True) for p in rows if np.isnan(p.reference).any()]
        for pair, losses in zip(new, look(new) if new else (), strict=True):
            pair.reference[...] = losses

    def _remember_all(self, strategy: Strategy) -> None:
        """Now or never, since the first update changes the model's own weights."""
        for rows, training in ((self.corpus.train, True), (self.corpus.valid, False)):
            if rows and np.isnan(rows[-1].reference).any():
                look, size = functools.partial(strategy.look, training=training), strategy.size
                with self.observer.aside():
                    for group in rows.groups(
                        self.scored_together * size, "Reference", self.observer
                    ):
                        self._remember(group, look)

    def _margin(self, pair: Pair, losses: Array) -> float:
        chosen, rejected = pair.reference.astype(np.float64) - losses.astype(np.float32)
        return float(self._beta * (chosen - rejected))

    def _margins(self, feeds: Feeds, outputs: Mapping[str, Array]) -> tuple[Array, Array]:
        """For each answer: its pair's margin, and 1 if it is the rejected one."""
        found: dict[int, Any] = {}
        for pair, term in self.results(feeds, outputs):
            found[id(pair)] = found.get(id(pair), 0) + term if pair.policy is None else pair.policy
        margins = [self._margin(pair, found[id(pair)]) for pair, _ in feeds[ROWS]]
        return np.array(margins), np.array([side for _, side in feeds[ROWS]])


def _sums(margins: Array) -> list[float]:
    return [float(each.sum()) for each in (np.logaddexp(0, -margins), margins, margins > 0)]
