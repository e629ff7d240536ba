"""MiniLM on each text task: the float and int8 exports, beside PyTorch with the same settings.

The exports are scored on the stock runtime, with none of onnxtrain's code.
"""

import argparse
import math
import re
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import scipy.stats
import torch
import transformers
from sklearn.metrics import f1_score
from torch.nn import functional

import onnxtrain
from benchmarks.inputs import task_rows

TASKS = {
    "embed": "embed",
    "tag": "tag",
    "pairs": "classify",
    "lists": "classify",
    "regress": "regress",
}
_ORIGINAL, _EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_FILES = {"float": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
_BATCH, _EPOCHS = 32, 3


class Job:
    def __init__(self, name, data, scratch):
        self.name, (self.train, self.scored) = name, getattr(task_rows, name)(data, scratch)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(_ORIGINAL)
        found = (label for row in self.train for label in row.get("tags") or row.get("labels", ()))
        self.classes = sorted(set(found)) or [0, 1][: 1 + (name == "pairs")]

    def encoded(self, rows, column="text"):
        columns = {"tag": ["tokens"], "pairs": ["query", "passage"]}.get(self.name, [column])
        texts = ([row[each] for row in rows] for each in columns)
        in_words = self.name == "tag"
        return self._tokenizer(
            *texts, is_split_into_words=in_words, padding=True, return_tensors="pt"
        )

    def truth(self, rows):
        if self.name == "lists":
            return torch.tensor([[float(c in row["labels"]) for c in self.classes] for row in rows])
        return torch.tensor(
            [row["label"] if self.name == "pairs" else [1.0 * row["score"]] for row in rows]
        )

    def loss(self, forward, rows):
        if self.name == "embed":
            a, b = (_pooled(forward(x), x) for x in (self.encoded(rows, c) for c in rows[0]))
            cosines = functional.normalize(a) @ functional.normalize(b).T
            return functional.cross_entropy(20 * cosines, torch.arange(len(rows)))
        logits = forward(batch := self.encoded(rows))
        if self.name == "tag":
            words = [
                (i, p, row["tags"][w]) for i, row in enumerate(rows) for w, p in _starts(batch, i)
            ]
            indices, places, tags = zip(*words, strict=True)
            labels = torch.tensor(list(map(self.classes.index, tags)))
            return functional.cross_entropy(logits[indices, places], labels)
        losses = {"pairs": functional.cross_entropy, "regress": functional.mse_loss}
        return losses.get(self.name, functional.binary_cross_entropy_with_logits)(
            logits, self.truth(rows)
        )

    def score(self, forward):
        """In points: a nearest neighbour's accuracy, F1, accuracy, or Spearman's correlation."""
        rows = [{"text": text} for text, _ in self.scored] if self.name == "embed" else self.scored
        batches = [self.encoded(rows[i : i + _BATCH]) for i in range(0, len(rows), _BATCH)]
        outputs = list(zip(map(forward, batches), batches, strict=True))
        if self.name == "embed":
            vectors = functional.normalize(torch.cat([_pooled(*each) for each in outputs]))
            nearest = (vectors @ vectors.T).fill_diagonal_(-1).argmax(1).numpy()
            intents = np.array([intent for _, intent in self.scored])
            return 100 * (intents[nearest] == intents).mean()
        if self.name == "tag":
            true, found = set(), set()
            each = ((out[i], _starts(batch, i)) for out, batch in outputs for i in range(len(out)))
            for number, (row, (logits, starts)) in enumerate(zip(rows, each, strict=True)):
                tags = {word: self.classes[logits[place].argmax()] for word, place in starts}
                true |= _entities(number, row["tags"])
                found |= _entities(
                    number, [tags.get(word, "O") for word in range(len(row["tags"]))]
                )
            return 200 * len(true & found) / (len(true) + len(found))
        logits, truth = torch.cat([each for each, _ in outputs]).numpy(), self.truth(rows).numpy()
        if self.name == "lists":
            return 100 * f1_score(truth, logits > 0, average="micro")
        if self.name == "pairs":
            return 100 * (logits.argmax(1) == truth).mean()
        return 100 * scipy.stats.spearmanr(logits, truth)[0]


def _pooled(tokens, batch):
    mask = batch["attention_mask"][..., None]
    return (tokens * mask).sum(1) / mask.sum(1)


def _starts(batch, index):
    words = batch.word_ids(index)
    return [(word, words.index(word)) for word in dict.fromkeys(words) if word is not None]


def _entities(row, tags):
    text = "".join(f"<{tag}>" for tag in tags)
    found = re.finditer(r"<[BI]-([^>]+)>(?:<I-\1>)*", text)
    return {(row, m[1], text.count("<", 0, m.start()), m[0].count("<")) for m in found}


def with_pytorch(job, seed):
    """Like the ONNX file, it has no dropout."""
    torch.manual_seed(seed)
    body = transformers.AutoModel.from_pretrained(_ORIGINAL).eval()
    head = torch.nn.Linear(body.config.hidden_size, len(job.classes))
    torch.nn.init.normal_(head.weight, std=0.02)
    torch.nn.init.constant_(head.bias, np.mean([row.get("score", 0) for row in job.train]))

    def forward(batch):
        tokens = body(**batch).last_hidden_state
        if job.name == "embed":
            return tokens
        return head(tokens if job.name == "tag" else _pooled(tokens, batch))

    groups = [{"params": body.parameters(), "lr": 1e-4}, {"params": head.parameters(), "lr": 3e-3}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    steps = _EPOCHS * math.ceil(len(job.train) / _BATCH)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(0.05 * steps), steps)
    for _ in range(_EPOCHS):
        for chosen in torch.randperm(len(job.train)).split(_BATCH):
            optimizer.zero_grad()
            job.loss(forward, [job.train[index] for index in chosen]).backward()
            torch.nn.utils.clip_grad_norm_([*body.parameters(), *head.parameters()], 1.0)
            optimizer.step()
            schedule.step()
    return torch.no_grad()(forward)


def with_onnxtrain(job, seed, file, folder):
    options = {"task": TASKS[job.name], "valid": "none", "report_to": "none", "overwrite": True}
    run = onnxtrain.finetune(_EXPORTED, job.train, folder, subfolder=file, seed=seed, **options)
    session = onnxruntime.InferenceSession(run.model / "model.onnx")
    return lambda batch: torch.tensor(
        session.run(None, {n: t.numpy() for n, t in batch.items()})[0]
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with e2e, banking77 and wnut17 in it")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print("| Task | PyTorch | float | int8 |\n| --- | --- | --- | --- |")
    for name in given.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            job, folder = Job(name, given.data, Path(scratch)), Path(scratch, "run")
            ours = [job.score(with_onnxtrain(job, given.seed, f, folder)) for f in _FILES.values()]
            scores = [job.score(with_pytorch(job, given.seed)), *ours]
        print(f"| {name} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
