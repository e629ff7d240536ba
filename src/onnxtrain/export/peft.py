"""A run's LoRA as an adapter for PEFT."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from onnxtrain.files import write_json
from onnxtrain.graph.storage import Array
from onnxtrain.lora.adapters import Adapter, RunLoRA
from onnxtrain.lora.linears import Part
from onnxtrain.lora.peft_names import CONFIG, PREFIX, WEIGHTS, modules_of


def write_peft(
    target: Path,
    family: str,
    layers: Sequence[Part],
    adapters: Mapping[str, Adapter],
    parameters: Mapping[str, Array],
    lora: RunLoRA,
    base_name: str | None,
) -> None:
    """Where Transformers has one layer for several of ours, their adapters stack into one."""
    modules, tensors, ranks, alphas = dict(modules_of(family, layers)), {}, {}, {}
    for module, rows in modules.items():
        own = [adapters[layer.name] for layer in rows if layer.name in adapters]
        if not own:
            continue
        ranks[module] = sum(adapter.rank for adapter in own)
        alphas[module] = own[0].scale * ranks[module]
        up, column = np.zeros((max(each.stop for each in rows.values()), ranks[module]), "f4"), 0
        for adapter in own:
            up[rows[adapter.part], column : column + adapter.rank] = parameters[adapter.b]
            column += adapter.rank
        down = np.concatenate([parameters[adapter.a] for adapter in own])
        tensors[f"{PREFIX}{module}.lora_A.weight"] = down
        tensors[f"{PREFIX}{module}.lora_B.weight"] = up
    safetensors.numpy.save_file(tensors, target / WEIGHTS, {"format": "pt"})
    kinds = {module.rpartition(".")[2] for module in ranks}
    everywhere = all(module in ranks for module in modules if module.rpartition(".")[2] in kinds)
    targets: str | list[str] = sorted(kinds) if everywhere else list(ranks)
    if family.endswith(("moe", "moe_text", "vl_text")):
        # PEFT would take a short name for an expert's layer, or for one of the vision tower.
        targets = "|".join(map(re.escape, ranks))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "fan_in_fan_out": family == "gpt2",
        "bias": "none",
        "inference_mode": True,
        "target_modules": targets,
        "rank_pattern": {module: rank for module, rank in ranks.items() if rank != lora.rank},
        "alpha_pattern": {m: a for m, a in alphas.items() if not math.isclose(a, lora.alpha)},
    }
    write_json(target / CONFIG, config)
