"""A conversation with a model, whose history stays within its context."""

from collections.abc import Callable, Iterator

from onnxtrain.data.chat import Conversation
from onnxtrain.data.records import BadRowError
from onnxtrain.data.templates import Message
from onnxtrain.errors import OnnxTrainError
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.generation import Generator, Sampling


class Dialogue:
    """`most` limits an answer's tokens. `messages` has every turn, forgotten ones too."""

    def __init__(
        self,
        decoder: Decoder,
        sampling: Sampling,
        system: str | None,
        most: int,
        notify: Callable[[str], None],
    ) -> None:
        self._generator, self._most, self._notify = Generator(decoder, sampling), most, notify
        self._context = decoder.longest
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._first = self._oldest = len(self.messages)
        if not self._generator.tokenizer.has_template:
            notify("The model has no chat template, so it goes on with the turns as one text.")

    def reply(self, text: str) -> Iterator[str]:
        """The answer, piece by piece. The history gets as much of it as is taken."""
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        prompt, ids, said = self._fitted(question), [], ""
        self.messages += question, answer
        for token in self._generator.tokens(prompt, self._most):
            ids.append(token)
            answer["content"] = self._generator.tokenizer.decode(ids)
            # One character may take several tokens.
            if piece := answer["content"].rstrip("\ufffd")[len(said) :]:
                said += piece
                yield piece
        yield answer["content"][len(said) :] + "\n"
        if len(ids) == self._most:
            self._notify(f"The answer is cut at {self._most} tokens. --max-tokens allows more.")
        elif len(prompt) + len(ids) == self._context:
            self._notify("The answer is cut at the end of the model's context.")

    def _fitted(self, question: Message) -> list[int]:
        """The prompt, less the oldest exchanges if they leave no room for an answer."""
        room = self._context - min(self._most, self._context / 2)
        try:
            for oldest in range(self._oldest, len(self.messages) + 1, 2):
                turns = [*self.messages[: self._first], *self.messages[oldest:], question]
                conversation = Conversation(turns, [False] * len(turns))
                if len(self._generator.tokenizer.prompt(conversation)) <= room:
                    break
            prompt = self._generator.prompt(conversation)
        except BadRowError as error:
            raise OnnxTrainError(f"The message cannot be used: {error}.") from None
        if oldest > self._oldest:
            self._oldest = oldest
            self._notify(
                f"To fit the context of {self._context} tokens, the first "
                f"{oldest - self._first} turns are forgotten."
            )
        return prompt
