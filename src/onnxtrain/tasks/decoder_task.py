"""What the tasks of language models do alike."""

import abc
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.data.corpus import Selection
from onnxtrain.data.dataset import Drafts
from onnxtrain.data.examples import Mapped, question_of
from onnxtrain.data.records import Columns
from onnxtrain.data.tokenizer import Row
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.findings import ANSWER_TOKENS, Findings, no_room_for
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.losses.cross_entropy import targets
from onnxtrain.models import genai_tokens
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.decoder_batches import Batcher
from onnxtrain.models.decoder_graph import PLACES, DecoderGraph
from onnxtrain.models.folder import ModelFolder
from onnxtrain.models.generation import Generator
from onnxtrain.passes import merged_decoder
from onnxtrain.passes.unpadding import map_tokens
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.program import Keep
from onnxtrain.runtime.ruler import Extent
from onnxtrain.tasks.task import Defaults, Example, Task

_PROMPTS, _LOOKED_AT, _OPENING = 3, 20, 24
"""For the report: how many answers, from how many rows, and plain text's tokens before one."""
_TIMED_TOKENS = 8


class DecoderTask(Task[Decoder, Example]):
    opens, makes = Decoder, "a language model"
    compares_with_base = True
    _is_following = False

    @staticmethod
    def defaults(model: Decoder) -> Defaults:
        return Defaults(train="lora", lr=2e-4, lora_lr=2e-4, batch_size=8, max_length=2048)

    @abc.abstractmethod
    def sequence_of(self, row: Example) -> Row:
        """The prompt, with the answer that the model is to learn."""

    def rows(self) -> tuple[Selection[Example], Selection[Example] | None]:
        rows, tokenizer = super().rows(), self.model.tokenizer(self.reading.today)
        if notice := genai_tokens.difference(self.model.folder, tokenizer, self._dataset.samples):
            self.observer.notify(notice)
        return rows

    @property
    def _dataset(self) -> Drafts:
        dataset = self.corpus.train.dataset
        assert isinstance(dataset, Drafts)
        return dataset

    def first_row(self) -> dict[str, Any]:
        row = self.sequence_of(self.corpus.train[0])
        decode = self.model.tokenizer(self.reading.today).decode
        runs = np.split(np.arange(len(row.ids)), np.flatnonzero(np.diff(row.supervised)) + 1)
        pieces = [
            {"text": decode(row.ids[run].tolist()), "supervised": bool(row.supervised[run[0]])}
            for run in runs
        ]
        return {"ids": row.ids.tolist(), "supervised": row.supervised.tolist(), "pieces": pieces}

    def build(self) -> Network:
        decoder, recipe = self.model, self.recipe
        self._graph = graph = DecoderGraph()
        model = decoder.model()
        if recipe.trains:
            merged_decoder.require_shared_weights(model.graph, decoder.folder.graph)
        network = Network(
            model, recipe.trainable, recipe.lora, graph, (), recipe.seed, recipe.compute
        )
        self._caches = [name_of(value) for value in network.inputs if value.name in decoder.caches]
        self.padded_because = graph.padded_because
        self._batcher = Batcher(
            not graph.padded_because, decoder.takes_one_row, decoder.switch_lengths
        )
        self._notify_padding(graph.padded_because)
        if graph.padded_because:
            self._require_causal(network)
        return network

    @property
    def vocabulary(self) -> int:
        assert self.network  # Only a built graph shows it.
        return self._graph.vocabulary

    def sample(self, lengths: Sequence[int]) -> Feeds:
        feeds, _ = self._inputs([np.full(length, row) for row, length in enumerate(lengths)])
        places = np.arange(sum(lengths))
        return feeds | {PLACES: places} | targets(places, places, 0)

    def largest(self, most_tokens: int) -> Sequence[Extent]:
        return self._batcher.largest(most_tokens, self.recipe.batch_size, self.corpus.longest)

    def write(self, parameters: Mapping[str, Array], target: Path) -> None:
        if not self._is_following:
            self.model.stop_at(self._dataset.stop_ids)
        self.model.write(self.network.deployed(parameters), target, self.vocabulary)

    def follow(self, tuned: ModelFolder | None) -> None:
        self._is_following = True
        self.model.stop_at(tuned.stop_ids if tuned else ())

    def exact_match(self, rows: Selection[Example], activity: str) -> float:
        """The fraction of last answers that the model gives, but for spaces around them."""
        generator, right = Generator(self.model), 0
        stops, decode = generator.tokenizer.stop_ids, generator.tokenizer.decode
        for (example,) in rows.groups(1, activity, self.observer):
            row = self.sequence_of(example)
            if row.supervised[1:].all():
                raise OnnxTrainError("Plain text has no answers to match. Drop --exact-match.")
            start = np.flatnonzero(row.supervised[1:] & ~row.supervised[:-1])[-1] + 1
            given = row.ids[start:][row.supervised[start:]].tolist()
            expected = decode(
                list(itertools.takewhile(lambda each: each not in stops, given))
            ).strip()
            said: list[int] = []
            for token in generator.tokens(row.ids[:start].tolist(), 2 * len(given) + _OPENING):
                said.append(token)
                if not expected.startswith(decode(said).rstrip("\ufffd").strip()):
                    break
            right += decode(said).strip() == expected
        return right / len(rows)

    def findings(self, tuned: ModelFolder, rows: Selection[Example]) -> Findings:
        examples, decode = self._examples(rows), self.model.tokenizer(self.reading.today).decode
        columns = {
            "prompt": list(map(decode, examples)),
            "expected": [decode(ids[: 4 * ANSWER_TOKENS]) for ids in examples.values()],
        }
        for name, model in {"before": self.model, "after": Decoder(tuned)}.items():
            generator = Generator(model)  # The one before it goes, and with it its model.
            columns[name] = [generator.continuation(ids, ANSWER_TOKENS) for ids in examples]
        texts = zip(*columns.values(), strict=True)
        return Findings(answers=[dict(zip(columns, each, strict=True)) for each in texts])

    def findings_seconds(self, rows: Selection[Example], pace: float, limit: int | None) -> float:
        if no_room_for(self.model.files, limit):
            return 0
        examples, times = self._examples(rows), [time.monotonic()]
        tokens = Generator(self.model).tokens(next(iter(examples)), _TIMED_TOKENS)
        times += [time.monotonic() for _ in tokens] or [time.monotonic()]
        each = (times[-1] - times[1]) / max(1, len(times) - 2)
        # The base model tends to run on, and the tuned one to answer as the rows do.
        count = sum(ANSWER_TOKENS + min(ANSWER_TOKENS, len(ids)) for ids in examples.values())
        return 2 * (times[1] - times[0] + len(examples) * pace) + count * each

    @property
    def question_columns(self) -> Columns:
        return Mapped.of(self.reading).columns

    def question(self, fields: dict[str, Any]) -> list[int]:
        generator = self._generator
        return generator.prompt(question_of(fields, generator.tokenizer, Mapped.of(self.reading)))

    def answers(self, questions: Iterable[list[int]], most_tokens: int) -> Iterator[dict[str, Any]]:
        generator, cut = self._generator, 0
        for prompt in questions:
            ids = list(generator.tokens(prompt, most_tokens))
            cut += len(ids) == min(most_tokens, self.model.longest - len(prompt))
            yield {"completion": generator.tokenizer.decode(ids)}
        if cut:
            self.observer.notify(f"{cut} of the answers are cut short. --max-tokens allows more.")

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self.model)

    def _examples(self, rows: Selection[Example]) -> dict[tuple[int, ...], list[int]]:
        """A few short prompts, each with the answer in its row."""
        examples = {}
        for index in range(min(len(rows), _LOOKED_AT)):
            row = self.sequence_of(rows[index])
            start = int(row.supervised.argmax())
            if row.supervised[1:].all():  # Plain text, which the models go on with.
                start = max(1, min(_OPENING, len(row.ids) // 2))
            length = int(np.append(row.supervised[start:], False).argmin())
            examples[tuple(row.ids[:start].tolist())] = row.ids[start : start + length].tolist()
        return {prompt: examples[prompt] for prompt in sorted(examples, key=len)[:_PROMPTS]}

    def _labelled(self, rows: Sequence[Row]) -> tuple[Feeds, Array, Array]:
        """The decoder's inputs, the unpadded token that predicts each label, and the labels."""
        wanted = [np.flatnonzero(row.supervised) for row in rows]
        # Nothing from the last label on is read, unless a row's length picks its rotary tables.
        ends = [None if self.model.switch_lengths else each[-1] for each in wanted]
        feeds, tokens = self._inputs([row.ids[:end] for row, end in zip(rows, ends, strict=True)])
        places = np.concatenate([tokens[index, each - 1] for index, each in enumerate(wanted)])
        labels = np.concatenate([row.ids[each] for row, each in zip(rows, wanted, strict=True)])
        return feeds, places, labels

    def _inputs(self, rows: Sequence[Array]) -> tuple[Feeds, Array]:
        """The decoder's inputs, and the unpadded token at each place of the padded rows."""
        mapped = map_tokens(rows, share_prefixes=self.padded_because is None)
        lengths = np.array([len(each) for each in rows])
        ids = np.zeros_like(mapped.tokens)
        ids[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
        caches = self.model.empty_caches(len(rows), self._caches)
        feeds = self.model.feeds(ids, lengths) | mapped.feeds
        return feeds | {name: a.astype(np.float32) for name, a in caches.items()}, mapped.tokens

    def _require_causal(self, network: Network) -> None:
        """A model that sees the next token would learn to copy it, while its loss fell."""
        program = network.program(training=False)
        body = program.part(0, len(program.stages) - 1)
        body.after_stage = mapping.release
        rows, found = [Row(np.array([3, 4, last, 0]), np.arange(4) > 0) for last in (5, 5, 6)], []
        for part in self._batcher.micro_batches(rows, self.micro_batch_tokens):
            feeds, places, labels = self._labelled(part)
            feeds |= {PLACES: places} | targets(labels, labels, 0)
            outputs, _ = body.forward(network.feeds(feeds, False), network.parameters, Keep.NOTHING)
            hidden = next(each for each in outputs.values() if each.ndim == 3)
            found += list(hidden.reshape(-1, 3, hidden.shape[2])[:, :2])
        first, again, other = found
        # Dynamic quantization takes its scale from all the tokens of a call, later ones too.
        allowed = (5e-2 if self.model.takes_one_row else 1e-4) * np.linalg.norm(first)
        if np.linalg.norm(other - first) > allowed + 10 * np.linalg.norm(again - first):
            raise OnnxTrainError(
                f"{self.model.folder.graph} is not causal: a token's logits depend on later "
                "tokens. For an encoder, pass --task classify. A decoder that was traced with "
                "one token has no mask: export it again with several."
            )
