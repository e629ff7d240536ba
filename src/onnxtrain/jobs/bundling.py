"""`bundle`: a model as static files that the JavaScript package trains."""

import dataclasses
import datetime
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.data.examples import Mapped, draft_of
from onnxtrain.data.records import BadRowError
from onnxtrain.data.tokenizer import Tokenizer, encode, load_backend
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export import bundle_graphs, bundles, peft
from onnxtrain.files import StrPath, new_folder, require_empty
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.resolving import training_task
from onnxtrain.jobs.settings import Settings
from onnxtrain.lora.adapters import RunLoRA
from onnxtrain.lora.peft_names import LABELS_KEY, OTHERS_KEY
from onnxtrain.models.encoder import MASK, Encoder
from onnxtrain.models.folder import LICENCES, ModelFolder
from onnxtrain.models.hub import located
from onnxtrain.runtime.compute import Compute
from onnxtrain.tasks.causal_lm import CausalLM
from onnxtrain.tasks.classify import Classify

_TEXT = "It's 12:45 in Zürich, so\tWHY  wait?\n\n1. Köln 東京 🙂 (x_y=3.14)"
"""Both languages must read this alike, or the driver refuses the bundle."""


@explained
def bundle(
    model: StrPath,
    output: StrPath,
    *,
    subfolder: str | None = None,
    train: str | None = None,
    lora_targets: str | None = None,
    rank: int = Settings.rank,
    alpha: float = Settings.alpha,
    seed: int = Settings.seed,
    labels: str | Sequence[str] | None = None,
) -> dict[str, Any]:
    """Write what the JavaScript package needs to train a language model or a text classifier."""
    require_empty(Path(output))
    with (
        Progress() as observer,
        located(model, subfolder, observer) as source,
        tempfile.TemporaryDirectory() as scratch,
    ):
        is_decoder, rows = source.kind == "decoder", Path(scratch, "rows.jsonl")
        # A task learns its head from its rows, and the same rows give `finetune` the same head.
        examples = [{"text": "a b c d", "label": name} for name in _labels(source, labels)]
        rows.write_text("".join(json.dumps(row) + "\n" for row in 2 * examples))
        settings = Settings.given(
            **{"model": model, "data": rows, "valid": "none", "precision": "fp32", "seed": seed},
            **{"train": train, "lora_targets": lora_targets, "rank": rank, "alpha": alpha},
            task="causal-lm" if is_decoder else "classify",
        )
        settings, task = training_task(settings, None, source, datetime.date.today(), observer)
        task.recipe = recipe = dataclasses.replace(task.recipe, compute=Compute(stock=True))
        assert isinstance(task, CausalLM | Classify)
        network = task.network
        if network.buffers:
            raise OnnxTrainError(f"{source.graph} has batch norms, which a bundle cannot train.")
        dropout = "A bundle trains without the model's dropout." * bool(network.mode(True).dropouts)
        for notice in filter(None, [network.tuning.notice(), dropout]):
            observer.notify(notice)
        if isinstance(task, CausalLM):
            others, facts = (
                {"generate": bundle_graphs.generating(network, task.model)},
                _decoder(task),
            )
        else:
            others, facts = {"answer": bundle_graphs.answering()}, _classifier(task)
        facts |= {"task": settings.task, "lr": settings.lr, "lr_scales": task.lr_scales}
        facts |= {"max_length": settings.max_length, "adapter": _adapter(task)}
        tokenizer = load_backend(source.tokenizer)
        with new_folder(Path(output)) as folder:
            bundles.write(folder, network, recipe.trainable, recipe.lora, tokenizer, others, facts)
            for licence in {file for pattern in LICENCES for file in source.root.glob(pattern)}:
                shutil.copyfile(licence, folder / licence.name)
    return {
        "output": str(output),
        "task": settings.task,
        "train": settings.train,
        "trainable": sum(array.size for array in network.parameters.values()),
        "bytes": sum(file.stat().st_size for file in Path(output).iterdir()),
    }


def _labels(source: ModelFolder, given: str | Sequence[str] | None) -> list[str]:
    if source.kind == "decoder":
        if given:
            raise OnnxTrainError("A language model has no use for --labels. Drop it.")
        return []
    if source.kind == "images":
        raise OnnxTrainError(f"{source.graph} reads images. Bundle a model that reads text.")
    names = given.split(",") if isinstance(given, str) else given or Encoder(source).classes
    names = [name.strip() for name in names]
    if len(names) < 2 or len({*names} - {""}) < len(names):
        raise OnnxTrainError("A classifier needs two or more different labels. Pass --labels A,B.")
    return names


def _decoder(task: CausalLM) -> dict[str, Any]:
    decoder, tokenizer = task.model, task.model.tokenizer(task.reading.today)
    turns = [{"role": role, "content": _TEXT} for role in ("user", "assistant") * 2]
    rows: list[dict[str, Any]] = [
        {"text": _TEXT},
        {"prompt": _TEXT, "completion": " Yes."},
        {"messages": turns},
    ]
    caches = decoder.empty_caches(1, decoder.caches)
    return {
        "reading": tokenizer.described()
        | {
            "vocabulary": task.vocabulary,
            "probes": [*filter(None, (_probe(tokenizer, r) for r in rows))],
        },
        "batching": {
            "one_row": bool(decoder.takes_one_row or decoder.switch_lengths),
            "shares_prefixes": task.padded_because is None,
            "switch_lengths": decoder.switch_lengths,
            "caches": {name: array.shape[1:] for name, array in caches.items()},
            "context_length": decoder.context_length,
        },
    }


def _probe(tokenizer: Tokenizer, fields: dict[str, Any]) -> dict[str, Any] | None:
    try:
        draft = draft_of(dict(fields), tokenizer, Mapped())
    except BadRowError:  # The model has no chat template.
        return None
    row, _ = tokenizer.row(draft, encode(tokenizer.backend, [draft.text], special=False)[0])
    # A template may write the date, so the driver is held only to the tokens of this text.
    spans = [
        [len(draft.text[:edge].encode("utf-16-le")) // 2 for edge in span]
        for span in draft.rendered.spans
    ]
    rendered = {"text": draft.text, "spans": spans, "is_chat": draft.is_chat}
    return rendered | {"ids": row.ids.tolist(), "supervised": row.supervised.tolist()}


def _classifier(task: Classify) -> dict[str, Any]:
    encoder = task.model
    assert isinstance(encoder, Encoder)
    if any(encoder.shapes["input_ids"]):
        raise OnnxTrainError(
            f"{encoder.folder.graph} takes inputs of fixed sizes. Export it with dynamic axes."
        )
    ids = encode(task.tokenizer, [_TEXT], special=True)[0].ids
    return {
        "reading": {"labels": task.head.classes, "probes": [{"text": _TEXT, "ids": ids}]},
        "batching": {
            "one_row": MASK not in encoder.shapes,
            "pad_id": encoder.config.get("pad_token_id") or 0,
        },
    }


def _adapter(task: CausalLM | Classify) -> dict[str, Any] | None:
    network, lora = task.network, task.recipe.lora
    if not isinstance(lora, RunLoRA) or not network.tuning.adapters:
        return None
    layout, config = peft.described(network, task.model.family, lora, None)
    if isinstance(
        task, Classify
    ):  # Our head pools otherwise than Transformers', so PEFT gets none.
        config |= {"task_type": None, LABELS_KEY: task.head.classes}
    if others := list(network.tuning.weights):
        config[OTHERS_KEY] = others
    return {
        "config": config,
        "tensors": {n: dataclasses.asdict(each) for n, each in layout.items()},
    }
