"""Embedding each anchor nearer to its positive than to the batch's other texts.

The loss needs a whole batch's vectors. Where one micro-batch cannot hold the texts, a first pass
finds the vectors and their gradients, and a second takes those back through the model (GradCache).
"""

import functools
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.data.columns import LABELS, SCORES, TEXTS, unlabelled_columns
from onnxtrain.data.corpus import Progress, Selection
from onnxtrain.data.records import Columns, text_of, tidy
from onnxtrain.data.related import ANCHORS, DOCUMENTS, POSITIVES, Related, RelatedTexts
from onnxtrain.data.tokenizer import encodable, encode
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.findings import MOST_CELLS, Findings
from onnxtrain.graph import editing
from onnxtrain.graph.dims import fresh_symbol
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.storage import Array
from onnxtrain.losses.ranking import ranking_loss, unit
from onnxtrain.models.backbone import Backbone
from onnxtrain.models.encoder import IDS
from onnxtrain.models.pooling import SENTENCE_CONFIG, Pooling
from onnxtrain.ops.registry import FLOAT
from onnxtrain.runtime.formula import Formula
from onnxtrain.tasks.encoder_task import EncoderTask, pieces
from onnxtrain.tasks.scores import Retrieval
from onnxtrain.tasks.task import Defaults, Peek
from onnxtrain.training.step import ROWS, Look, Strategy

_ANCHORS_AT_ONCE = 256
"""So that the cosines of a large batch never exist at once."""
_WEIGHTS, _VECTORS = "loss/pooling", "loss/vectors"


@dataclass(frozen=True)
class _Text:
    ids: Array
    start: int
    """The first token that is pooled."""
    place: int = 0
    """In its batch: the anchors come first, then their positives, then the negatives."""
    is_anchor: bool = False
    loss: float = 0.0
    gradient: Array | None = None
    """Of its vector. With `loss`, it comes from a first pass."""
    types: None = None


class Embed(EncoderTask[Related]):
    makes = "an embedder"
    options = ("text_column", "pair_column")
    validated = ("loss", "recall_at_1", "recall_at_10", "mrr")
    compares_with_base = True
    scored_together = 32
    """Also the batch of the validation loss, so that runs of any batch size compare."""

    @staticmethod
    def defaults(model: Backbone) -> Defaults:
        usual = EncoderTask.defaults(model)
        stated = model.folder.config(SENTENCE_CONFIG).get("max_seq_length")
        return replace(usual, max_length=stated or usual.max_length)

    @staticmethod
    def recognises(peek: Peek) -> bool:
        has_label = peek.has([*LABELS, *SCORES]) or "label_column" in peek.named
        return peek.has(ANCHORS, POSITIVES) and not has_label

    @property
    def output(self) -> str:
        return self._pooling.output

    @property
    def texts_in_a_row(self) -> int:
        dataset = self.corpus.train.dataset
        assert isinstance(dataset, RelatedTexts)
        return dataset.most_texts

    def read(self, files: list[Path], progress: Progress) -> RelatedTexts:
        def prompted(text: str, is_anchor: bool) -> str:
            return self._pooling.prompted(text, self._prompts[not is_anchor])

        return RelatedTexts(files, self.tokenizer, self.reading, prompted, progress)

    def first_row(self) -> dict[str, Any]:
        row = self.corpus.train[0]
        anchor, positive = (self.text_of(ids, special=True) for ids in row.texts[:2])
        return {"ids": row.ids.tolist(), "pieces": pieces(anchor, positive)}

    def rows(self) -> tuple[Selection[Related], Selection[Related] | None]:
        if min(self.recipe.batch_size, len(self.corpus.train)) * (self.texts_in_a_row - 1) < 2:
            raise OnnxTrainError(
                "A batch of one row with no negative leaves nothing to tell apart. "
                "Raise --batch-size, or add rows or negatives."
            )
        if self._pooling.notice:
            self.observer.notify(self._pooling.notice)
        return super().rows()

    def usual_rows(self) -> list[_Text]:
        return self._texts(super().usual_rows())

    def prepared(self, rows: Sequence[Related], strategy: Strategy, look: Look) -> list[_Text]:
        texts = self._texts(rows)
        if strategy.size == 1 and not any(itertools.islice(self.micro_batches(texts, True), 1, 2)):
            return texts
        return self._with_gradients(texts, look(texts))

    def add_loss(self, model: ir.Model) -> None:
        """Pooling with weights that are known before is done in the graph, and so on its device."""
        if self._pools_inside:
            builder, graph = Builder(editing.opset_of(model)), model.graph
            tokens = Tensor(builder, graph.outputs[0]).cast(FLOAT)
            weights = builder.input(
                _WEIGHTS, FLOAT, *(tokens.dims or [fresh_symbol(), fresh_symbol()])[:2], 1
            )
            vectors = (tokens * weights).sum(1, keepdims=False).value
            graph.inputs.append(weights.value)
            editing.insert(builder.nodes, graph)
            vectors.name = _VECTORS
            editing.set_outputs(graph, [vectors])

    def micro_batches(self, rows: Sequence[Any], training: bool) -> Iterator[Feeds]:
        for feeds in super().micro_batches(rows, training):
            blank = np.empty((*feeds[IDS].shape, 0))
            yield feeds | {_WEIGHTS: self._weights(feeds, blank)} if self._pools_inside else feeds

    def sample(self, lengths: Sequence[int]) -> Feeds:
        feeds = super().sample(lengths)
        return feeds | {_WEIGHTS: np.zeros((*feeds[IDS].shape, 1), np.float32)}

    def results(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Iterator[tuple[_Text, Array]]:
        if _VECTORS in outputs:
            return zip(feeds[ROWS], outputs[_VECTORS], strict=False)
        tokens = self._tokens(outputs)
        return zip(feeds[ROWS], (tokens * self._weights(feeds, tokens)).sum(1), strict=False)

    def result_size(self, row: _Text) -> int:
        return self._width

    def tally(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Sequence[float]:
        return [sum(text.loss for text in self._settled(feeds, outputs))]

    def seeds(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Feeds:
        output = outputs[_VECTORS if _VECTORS in outputs else self.output]
        gradients = np.zeros((len(output), output.shape[-1]), output.dtype)
        for index, text in enumerate(self._settled(feeds, outputs)):
            gradients[index] = text.gradient
        if _VECTORS in outputs:
            return {_VECTORS: gradients}
        spread = self._weights(feeds, self._tokens(outputs)) * gradients[:, None]
        return {self.output: spread.reshape(output.shape)}

    def scores(self, groups: Iterable[list[Related]], look: Look) -> dict[str, Any]:
        loss, retrieval = self._searched(groups, look)
        ranks = retrieval.ranks()
        recalls = {f"recall_at_{most}": float((ranks <= most).mean()) for most in (1, 10)}
        return {"loss": loss, **recalls, "mrr": float((1 / ranks).mean())}

    def shown(self, groups: Iterable[list[Related]], look: Look) -> Findings:
        rows = list(groups)
        ranks = self._searched(rows, look)[1].ranks()
        missed = [each for each in zip(ranks, itertools.chain(*rows), strict=True) if each[0] > 1]
        worst = heapq.nlargest(MOST_CELLS, missed, key=lambda each: each[0])
        return Findings(
            title="The worst searches",
            summary=f"ranks another text first for {len(missed)} of {len(ranks)}",
            heads=("Anchor", "Positive", "Rank"),
            cells=[(*map(self.text_of, row.texts[:2]), int(rank)) for rank, row in worst],
        )

    def describe(self, root: Path) -> None:
        self.model.write_config(root, {"finetuning_task": "embed"})

    @property
    def question_columns(self) -> Columns:
        return Columns([self.reading.text_column, *TEXTS, *ANCHORS, *DOCUMENTS], "--text-column")

    def question(self, fields: dict[str, Any]) -> tuple[str, str]:
        """The text and its prompt, which goes by its column's name."""
        asked, found = (tidy(n or "") for n in (self.reading.text_column, self.reading.pair_column))
        known = filter(fields.__contains__, [asked, *ANCHORS, "text", found, *DOCUMENTS])
        column = next(known, None) or unlabelled_columns(fields, self.reading, pairs=False).text
        prompts = dict.fromkeys([asked, *ANCHORS], self._prompts[0])
        prompts |= dict.fromkeys([found, *DOCUMENTS], self._prompts[1])
        return encodable(text_of(fields, column)), prompts.get(column, self._pooling.prompt)

    def answers(self, questions: Iterable[Any], most_tokens: int) -> Iterator[dict[str, Any]]:
        asked, again = itertools.tee(questions)
        for encodings in self.encoded(itertools.starmap(self._pooling.prompted, asked)):
            texts = [_Text(np.array(e.ids), self._start(next(again)[1])) for e in encodings]
            for vector in self.deployed(texts):
                yield {"embedding": (unit(vector) if self._pooling.normalises else vector).tolist()}

    @functools.cached_property
    def _pooling(self) -> Pooling:
        return Pooling(self.model)

    @property
    def _prompts(self) -> tuple[str, str]:
        return self._pooling.query_prompt, self._pooling.document_prompt

    @functools.cached_property
    def _width(self) -> int:
        stated = (self.model.shapes[self.output] or [None])[-1]
        return stated or len(self.deployed(self.usual_rows()[:1])[0])

    def _start(self, prompt: str) -> int:
        """Sentence Transformers leaves out the opening tokens with the prompt."""
        if self._pooling.includes_prompt or not prompt:
            return 0
        (encoding,) = encode(self.tokenizer, [self._pooling.prompted("", prompt)], special=True)
        return len(encoding.ids) - int(encoding.special_tokens_mask[-1])

    def _texts(self, rows: Sequence[Related]) -> list[_Text]:
        ordered = [row.texts[side] for side in (0, 1) for row in rows]
        ordered += [ids for row in rows for ids in row.texts[2:]]
        starts = list(map(self._start, self._prompts))
        return [
            _Text(ids, starts[place >= len(rows)], place, is_anchor=place < len(rows))
            for place, ids in enumerate(ordered)
        ]

    @property
    def _pools_inside(self) -> bool:
        return self._pooling.mode not in (None, "max")

    def _tokens(self, outputs: Mapping[str, Array]) -> Array:
        output = outputs[self.output]
        return output.reshape(len(output), -1, output.shape[-1])

    def _weights(self, feeds: Feeds, tokens: Array) -> Array:
        spans = [(min(text.start, len(text.ids) - 1), len(text.ids)) for text in feeds[ROWS]]
        return self._pooling.weights(tokens, spans)

    def _settled(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Sequence[_Text]:
        """A micro-batch's texts, with their gradients. Without a first pass it is the batch."""
        texts: Any = feeds[ROWS]
        if texts[0].gradient is not None:
            return list(texts)
        return self._with_gradients(texts, [each for _, each in self.results(feeds, outputs)])

    def _with_gradients(self, texts: Sequence[_Text], vectors: Sequence[Array]) -> list[_Text]:
        count = sum(text.is_anchor for text in texts)
        order = np.argsort([text.place for text in texts])
        feeds: Feeds = {"vectors": np.array(vectors, np.float32), "candidates": order[count:]}
        loss, gradient = 0.0, np.zeros_like(feeds["vectors"])
        for labels in np.split(np.arange(count), range(_ANCHORS_AT_ONCE, count, _ANCHORS_AT_ONCE)):
            feeds |= {"anchors": order[labels], "labels": labels}
            part, found = _formula(gradient.shape[1]).with_gradient(feeds)
            loss, gradient = loss + part, gradient + found["vectors"]
        share = loss / len(texts)
        return [replace(t, loss=share, gradient=g) for t, g in zip(texts, gradient, strict=True)]

    def _searched(self, groups: Iterable[list[Related]], look: Look) -> tuple[float, Retrieval]:
        retrieval, loss, count = Retrieval(), 0.0, 0
        for group in groups:
            vectors = look(texts := self._texts(group))
            loss += sum(text.loss for text in self._with_gradients(texts, vectors))
            count += len(group)
            retrieval.add(
                [text.ids.tobytes() for text in texts], unit(np.array(vectors)), len(group)
            )
        return loss / count, retrieval


@functools.cache
def _formula(width: int) -> Formula:
    sample: Feeds = dict.fromkeys(("anchors", "candidates", "labels"), np.zeros(1, np.int64))
    sample["vectors"] = np.zeros((1, width), np.float32)
    return Formula(lambda given: ranking_loss(**given), sample, "vectors")
