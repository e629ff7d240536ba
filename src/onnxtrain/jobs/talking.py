"""`generate` and `chat`, with what a run made or with any language model."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.files import StrPath
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.stored_run import StoredRun
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.dialogue import Dialogue
from onnxtrain.models.generation import Generator, Sampling, turns_for
from onnxtrain.models.hub import locate
from onnxtrain.observer import Observer
from onnxtrain.training.run_folder import RunFolder


@explained
def generate(
    target: StrPath,
    prompt: str | Sequence[str],
    *,
    system: str | None = None,
    max_tokens: int = 128,
    base: StrPath | None = None,
    subfolder: str | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """Answer prompts with a model, or with a run's base and tuned models."""
    columns = {"prompt": [prompt] if isinstance(prompt, str) else list(prompt)}
    with Progress() as observer:
        sampling = _sampling(temperature, top_p, seed, observer)
        models = {"model": tuned_model(target, subfolder, observer)}
        if RunFolder(Path(target)).exists:
            before = StoredRun(target, base, observer).base_task().model
            models = {"base": before, "tuned": models["model"]}
    asked = [turns_for(each, system) for each in columns["prompt"]]
    for name, model in models.items():
        generator = Generator(model, sampling)  # The one before it goes, and with it its model.
        columns[name] = [generator.answer(each, max_tokens) for each in asked]
    rows = zip(*columns.values(), strict=True)
    return {"answers": [dict(zip(columns, row, strict=True)) for row in rows]}


@explained
def chat(
    target: StrPath,
    prompts: Iterable[str],
    *,
    on_answer: Callable[[Iterator[str]], object] | None = None,
    system: str | None = None,
    max_tokens: int = 512,
    subfolder: str | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """Answer each of the user's turns with those before it in mind, and return all the messages.

    `on_answer` gets each answer as an iterator of its pieces, and may stop taking them.
    """
    with Progress() as observer:
        sampling = _sampling(temperature, top_p, seed, observer)
        model = tuned_model(target, subfolder, observer)
        dialogue = Dialogue(model, sampling, system, max_tokens, observer.notify)
        for prompt in [prompts] if isinstance(prompts, str) else prompts:
            (on_answer or collections.deque)(dialogue.reply(prompt))
    return {"messages": dialogue.messages}


def tuned_model(target: StrPath, subfolder: str | None, observer: Observer) -> Decoder:
    """What a run shipped, or else the model that `target` names."""
    if not RunFolder(Path(target)).exists:
        return Decoder(locate(str(target), subfolder, observer.notify))
    run = StoredRun(target, None, observer)
    run.require_language_model()
    return Decoder(run.tuned)


def _sampling(
    temperature: float | None, top_p: float | None, seed: int | None, observer: Observer
) -> Sampling:
    sampling = Sampling(temperature, top_p, seed)
    if sampling.is_greedy and (seed is not None or top_p is not None):
        observer.notify("The likeliest token is taken each time. Pass a --temperature to sample.")
    return sampling
