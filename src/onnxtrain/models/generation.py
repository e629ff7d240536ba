"""Greedy generation from a model folder exactly as it is shipped."""

import datetime
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnxtrain.data.chat import Conversation
from onnxtrain.data.records import BadRowError
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.models.decoder import LOGITS, Decoder
from onnxtrain.runtime.session import Session, stock_session


class Generator:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.tokenizer = decoder.tokenizer(datetime.date.today())

    def answers(self, conversations: Iterable[Conversation], most: int) -> list[str]:
        return self.continuations(list(map(self._encode, conversations)), most)

    def continuations(self, prompts: Sequence[Sequence[int]], most: int) -> list[str]:
        # Loaded here, so that only one model is in memory at a time.
        session = stock_session(self._decoder.folder.graph)
        return [self.tokenizer.decode(list(self._continue(session, ids, most))) for ids in prompts]

    def _encode(self, turns: Conversation) -> list[int]:
        try:
            ids = self.tokenizer.prompt(turns)
        except BadRowError as error:
            raise OnnxTrainError(f"The prompt cannot be used: {error}.") from None
        limit = self._decoder.context_length
        if not ids or (limit and len(ids) >= limit):
            raise OnnxTrainError(
                f"The prompt has {len(ids)} tokens. Give it 1 to {(limit or 1) - 1}."
            )
        return ids

    def _continue(self, session: Session, prompt: Sequence[int], most: int) -> Iterator[int]:
        decoder, ids, cached = self._decoder, list(prompt), 0
        caches: dict[str, Array] = {}
        end = len(ids) + most
        while len(ids) < min(end, decoder.context_length or end):
            # Past a switch of rotary tables, the cached keys were rotated by the wrong ones.
            if not caches or len(ids) - 1 in decoder.switch_lengths:
                caches, cached = decoder.empty_caches(1, decoder.caches), 0
            feeds = decoder.feeds(np.array([ids[cached:]]), np.array([len(ids)]), cached)
            outputs = session.run(feeds | caches)
            caches = {past: outputs[present] for past, present in decoder.caches.items()}
            cached = len(ids)
            ids.append(int(outputs[LOGITS][0, -1].argmax()))
            if ids[-1] in self.tokenizer.stop_ids:
                return
            yield ids[-1]
