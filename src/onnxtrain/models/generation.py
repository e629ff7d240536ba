"""Generation from a model folder exactly as it is shipped."""

import datetime
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxtrain.data.chat import Conversation
from onnxtrain.data.records import BadRowError
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.models.decoder import LOGITS, Decoder
from onnxtrain.runtime.session import Session, stock_session


@dataclass(frozen=True)
class Sampling:
    """With neither a temperature nor `top_p`, the likeliest token is taken."""

    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= (self.temperature or 0) < math.inf:
            raise OnnxTrainError(f"--temperature must be zero or more, not {self.temperature}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise OnnxTrainError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if (self.seed or 0) < 0:
            raise OnnxTrainError(f"--seed must be zero or more, not {self.seed}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature is None and self.top_p is None)

    def pick(self, logits: Array, random: np.random.Generator) -> int:
        if self.is_greedy:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")
        with np.errstate(over="ignore"):
            scaled = (logits[order].astype(np.float64) - logits.max()) / (self.temperature or 1)
        mass = np.exp(scaled).cumsum()
        # The fewest tokens that hold `top_p` of the probability.
        nucleus = mass[: np.searchsorted(mass, (self.top_p or 1) * mass[-1]) + 1]
        return int(order[np.searchsorted(nucleus, random.random() * nucleus[-1])])


class Generator:
    """Loads the model on first use. A prompt that goes on from the last answer reuses its cache."""

    def __init__(self, decoder: Decoder, sampling: Sampling | None = None) -> None:
        self._decoder, self._sampling = decoder, sampling or Sampling()
        self._random = np.random.default_rng(self._sampling.seed)
        self._past: tuple[list[int], dict[str, Array]] = [], {}
        self.tokenizer = decoder.tokenizer(datetime.date.today())

    def answer(self, conversation: Conversation, most: int) -> str:
        try:
            return self.continuation(self.prompt(conversation), most)
        except BadRowError as error:
            raise OnnxTrainError(f"The prompt cannot be used: {error}.") from None

    def continuation(self, prompt: Sequence[int], most: int) -> str:
        return self.tokenizer.decode(list(self.tokens(prompt, most)))

    def prompt(self, conversation: Conversation) -> list[int]:
        ids, limit = self.tokenizer.prompt(conversation), self._decoder.longest
        if not 0 < len(ids) < limit:
            raise BadRowError(f"it has {len(ids)} tokens. Give it 1 to {limit - 1}")
        return ids

    def tokens(self, prompt: Sequence[int], most: int) -> Iterator[int]:
        decoder, ids = self._decoder, list(prompt)
        known, caches = self._past
        if not decoder.extends_caches or ids[:-1][: len(known)] != known:
            known, caches = self._past = [], {}
        while len(ids) < min(len(prompt) + most, decoder.longest):
            # Past a switch of rotary tables, the cached keys were rotated by the wrong ones.
            if not caches or len(ids) - 1 in decoder.switch_lengths:
                known, caches = [], decoder.empty_caches(1, decoder.caches)
            feeds = decoder.feeds(np.array([ids[len(known) :]]), np.array([len(ids)]), len(known))
            outputs = self._session.run(feeds | caches)
            caches = {past: outputs[present] for past, present in decoder.caches.items()}
            known, _ = self._past = list(ids), caches
            ids.append(self._sampling.pick(outputs[LOGITS][0, -1], self._random))
            if ids[-1] in self.tokenizer.stop_ids:
                return
            yield ids[-1]

    @functools.cached_property
    def _session(self) -> Session:
        return stock_session(self._decoder.folder.graph)


def turns_for(prompt: str, system: str | None) -> Conversation:
    turns = [{"role": "system", "content": system}] if system else []
    turns.append({"role": "user", "content": prompt})
    return Conversation(turns, [False] * len(turns))
