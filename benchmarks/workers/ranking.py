"""Sentence Transformers' ranking loss. Like the ONNX file, the model runs without dropout."""

import argparse
import json
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks.inputs.texts import read_lines

_BATCH = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    given = parser.parse_args()
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()
    loss_of, rows = MultipleNegativesRankingLoss(model), read_lines(given.data)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    for step in range(given.steps):
        batch = rows[step * _BATCH : (step + 1) * _BATCH]
        features = [model.preprocess([row[column] for row in batch]) for column in batch[0]]
        tokens = sum(int(each["attention_mask"].sum()) for each in features)
        began = time.perf_counter()
        optimizer.zero_grad()
        (loss := loss_of(features, torch.zeros(len(batch)))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(
            json.dumps(
                {"loss": loss.item(), "seconds": time.perf_counter() - began, "tokens": tokens}
            )
        )


if __name__ == "__main__":
    main()
