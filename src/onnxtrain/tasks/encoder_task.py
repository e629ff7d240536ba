"""What the tasks of encoders do alike, for texts and for images."""

import abc
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import onnx_ir as ir
import tokenizers

from onnxtrain.arrays import Feeds
from onnxtrain.data.corpus import Selection
from onnxtrain.data.tokenizer import Text, encode
from onnxtrain.export.report.findings import MOST_SCORED, Findings, no_room_for
from onnxtrain.graph import editing, storage
from onnxtrain.graph.storage import Array
from onnxtrain.graph.walk import free_values, nodes_for
from onnxtrain.lora.linears import linears_of
from onnxtrain.models.backbone import Backbone
from onnxtrain.models.encoder import Encoder
from onnxtrain.models.encoder_unpadding import blank_padding, unpad
from onnxtrain.models.folder import ModelFolder
from onnxtrain.passes.prepare import prepare
from onnxtrain.quantization.integers import layer_weights
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.ruler import Extent
from onnxtrain.runtime.session import Session
from onnxtrain.tasks.task import Defaults, Example, Recipe, Task
from onnxtrain.training.step import ROWS, Look, Strategy

_RATE, _LORA_RATE, _NEW_HEAD_RATE = 1e-4, 1e-3, 3e-3


class EncoderTask(Task[Backbone, Example]):
    """Scores come from `results`: of the network in a run, and of the stock runtime after it."""

    opens: ClassVar[type[Backbone]] = Encoder
    scored_together = 128
    micro_batch_tokens = 2048
    validated: Sequence[str]
    """Those of its `scores` that a run logs."""
    fixed_statistics = False
    padded_because: str | None = None
    _followed: Backbone | None = None

    @staticmethod
    def defaults(model: Backbone) -> Defaults:
        train = "lora" if model.has_quantized_weights else "all"
        return Defaults(train=train, lr=_RATE, lora_lr=_LORA_RATE, batch_size=32, max_length=512)

    @property
    @abc.abstractmethod
    def output(self) -> str:
        """The model's output that results are taken from."""

    @abc.abstractmethod
    def scores(self, groups: Iterable[list[Example]], look: Look) -> dict[str, Any]: ...

    @abc.abstractmethod
    def shown(self, groups: Iterable[list[Example]], look: Look) -> Findings: ...

    @abc.abstractmethod
    def describe(self, root: Path) -> None:
        """Write what an app must know of the result into a copy of the model's own files."""

    def fit_head(self, model: ir.Model) -> dict[str, float]:
        """Returns any new weights' names, each with the scale of the outputs that it makes."""
        return {}

    def add_loss(self, model: ir.Model) -> None:
        """To a prepared model. A loss that spans micro-batches stays outside it."""

    def loss_feeds(self, rows: Sequence[Any], training: bool) -> Feeds:
        return {}

    def build(self) -> Network:
        recipe, model = self.recipe, self.model.model()
        head, lora = self.fit_head(model), recipe.lora
        nodes = nodes_for([value for value in model.graph.outputs if value.name == self.output])
        needed, read = set(nodes), set(free_values(nodes))
        if lora and lora.targets is None:  # A new head is trained whole, so it gets no adapter.
            linears = [each for each in linears_of(model.graph) if each.node in needed]
            layers = [each.name for each in linears if each.weight.name not in head]
            lora = replace(lora, targets=layers) if layers or not head else None
        if recipe.lora and not lora:
            self.observer.notify(
                "The model has no linear layer for LoRA, so only its head trains. With --train "
                "all, its weights do too, and become floats."
            )
        # Weights that only other outputs read, such as a pooler's, can have no gradient.
        unread = [f"!{w.name}" for w in layer_weights(model.graph) if w.value not in read]
        has_others = bool(recipe.trainable) and len(model.graph.outputs) > 1
        network = Network(
            model,
            [*recipe.trainable, *head, *(unread if has_others else ())],
            lora,
            prepare if self._followed else self._prepared_model,
            seed=recipe.seed,
            compute=recipe.compute,
            fixed_statistics=self.fixed_statistics,
        )
        self._notify_padding(self.padded_because)
        rate = _NEW_HEAD_RATE / (_LORA_RATE if recipe.lora else _RATE)
        self.lr_scales = {name: rate * scale for name, scale in head.items()}
        # Now, since a rank may later hold only a part of the parameters.
        self._bytes_to_save = storage.bytes_to_save(network.deployed(network.parameters))
        return network

    def micro_batches(self, rows: Sequence[Any], training: bool) -> Iterator[Feeds]:
        most, unpadded = self.micro_batch_tokens, not self.padded_because
        for own, feeds in self.model.micro_batches(rows, most, unpadded=unpadded):
            yield _with_rows(feeds | self.loss_feeds(own, training), own)

    def sample(self, lengths: Sequence[int]) -> Feeds:
        return self.model.sample(lengths, unpadded=not self.padded_because)

    def largest(self, most_tokens: int) -> Sequence[Extent]:
        rows, longest = self.recipe.batch_size * self.texts_in_a_row, self.corpus.longest
        return self.model.largest(most_tokens, rows, longest, unpadded=not self.padded_because)

    @property
    def texts_in_a_row(self) -> int:
        return 1

    def demand(self) -> Demand:
        return replace(super().demand(), writing=self._bytes_to_save)

    def validate(self, strategy: Strategy, rows: Selection[Example]) -> dict[str, float]:
        groups = rows.groups(self.scored_together, "Validating", self.observer)
        scores = self.scores(groups, strategy.look)
        return {name: scores[name] for name in self.validated if name in scores}

    def evaluate(self, rows: Selection[Example], activity: str = "Scoring") -> dict[str, Any]:
        return self.scores(
            rows.groups(self.scored_together, activity, self.observer), self.deployed
        )

    def findings(self, tuned: ModelFolder, rows: Selection[Example]) -> Findings:
        task, groups = self._as_shipped(tuned, rows)
        return task.shown(groups, task.deployed)

    def check_deployed(self, tuned: Path, loss: float, limit: int | None) -> None:
        rows = self.corpus.valid
        if not rows or not self.model.has_quantized_weights or no_room_for(tuned.iterdir(), limit):
            return
        task, groups = self._as_shipped(ModelFolder.at(tuned), rows)
        found = task.scores(groups, task.deployed)["loss"]
        if not math.isclose(found, min(found, loss), rel_tol=0.25, abs_tol=0.05):
            self.observer.notify(
                f"On the stock runtime here, the model's validation loss is {found:.4f}, and not "
                f"{loss:.4f}. Its 8-bit kernels can overflow on x86 processors without VNNI. Set "
                "session.x64quantprecision to 1 in your app, or start from a file that was "
                "quantized with reduce_range."
            )

    def deployed(self, rows: Sequence[Any]) -> list[Array]:
        """Each row's result on the stock runtime."""
        found: dict[int, Array] = {}
        for own, feeds in self.model.micro_batches(rows, type(self).micro_batch_tokens):
            results = self.results(_with_rows(feeds, own), self._session.run(feeds, [self.output]))
            found |= {id(row): result.astype(float).ravel() for row, result in results}
        return [found[id(row)] for row in rows]

    def write(self, parameters: Mapping[str, Array], target: Path) -> None:
        self.write_model(self.network.deployed(parameters), target)

    def write_model(self, model: ir.Model, target: Path) -> None:
        self.model.folder.copy_companions(target)
        storage.save(model, target / "model.onnx")
        self.describe(target)

    def follow(self, tuned: ModelFolder | None) -> None:
        self._followed = self.opens(tuned) if tuned else None

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        assert isinstance(self.model, Encoder)
        return self.model.tokenizer(self.reading.max_length)

    def text_of(self, ids: Array, *, special: bool = False) -> str:
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=not special))

    def grouped(self, questions: Iterable[Any]) -> Iterator[list[Any]]:
        remaining = iter(questions)
        while some := list(itertools.islice(remaining, self.scored_together)):
            yield some

    def encoded(self, texts: Iterable[Text]) -> Iterator[list[tokenizers.Encoding]]:
        """A few at a time."""
        cut = 0
        for some in self.grouped(texts):
            encodings = encode(self.tokenizer, some, special=True)
            cut += sum(bool(each.overflowing) for each in encodings)
            yield encodings
        if cut:
            self.observer.notify(f"{cut} of the texts are cut to {self.reading.max_length} tokens.")

    def _as_shipped(
        self, tuned: ModelFolder, rows: Selection[Example]
    ) -> tuple[Self, Iterator[list[Example]]]:
        task = type(self)(self.opens(tuned), self.reading, Recipe(), self.observer)
        return task, rows.spread(MOST_SCORED).groups(self.scored_together, "Scoring", self.observer)

    @functools.cached_property
    def _session(self) -> Session:
        return Session(self.model.folder.graph)

    def _prepared_model(self, model: ir.Model, state: Mapping[str, Array]) -> ir.Model:
        editing.set_outputs(model.graph, [v for v in model.graph.outputs if v.name == self.output])
        model = prepare(model, state)
        if isinstance(self.model, Encoder):
            blank_padding(model)
            ids = self.usual_rows()[0].ids
            self.padded_because = self.padded_because or unpad(model, state, self.model, ids)
        self.add_loss(model)
        return model


def pieces(text: str, answer: object) -> list[dict[str, Any]]:
    """For `first_row`."""
    return [{"text": f"{text} ", "supervised": False}, {"text": str(answer), "supervised": True}]


def _with_rows(feeds: Feeds, rows: Any) -> Feeds:
    return feeds | {ROWS: rows}
