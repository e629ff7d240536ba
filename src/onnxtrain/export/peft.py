"""LoRA as an adapter for PEFT."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from onnxtrain.files import write_json
from onnxtrain.lora.adapters import RunLoRA
from onnxtrain.lora.linears import linears_of
from onnxtrain.lora.peft_names import CONFIG, PREFIX, WEIGHTS, modules_of
from onnxtrain.runtime.network import Network


@dataclass(frozen=True)
class Stacked:
    """A matrix of the adapter. It is zero but for some parameters, each at a row and a column."""

    shape: tuple[int, int]
    parts: dict[str, tuple[int, int]] = field(default_factory=dict)


def write_peft(
    target: Path, network: Network, layout: Mapping[str, Stacked], config: dict[str, Any]
) -> None:
    tensors = {name: np.zeros(each.shape, np.float32) for name, each in layout.items()}
    for name, stacked in layout.items():
        for parameter, (row, column) in stacked.parts.items():
            height, width = (array := network.parameters[parameter]).shape
            tensors[name][row : row + height, column : column + width] = array
    safetensors.numpy.save_file(tensors, target / WEIGHTS, {"format": "pt"})
    write_json(target / CONFIG, config)


def described(
    network: Network, family: str, lora: RunLoRA, base_name: str | None
) -> tuple[dict[str, Stacked], dict[str, Any]]:
    """The adapter's matrices and its configuration.

    Where Transformers has one layer for several of ours, their adapters stack into one.
    """
    graph, adapters = network.tuning.with_weights(network.parameters).graph, network.tuning.adapters
    layers = [part for linear in linears_of(graph) for part in linear.parts]
    modules, ranks, alphas = dict(modules_of(family, layers)), {}, {}
    layout: dict[str, Stacked] = {}
    for module, rows in modules.items():
        own = [adapters[layer.name] for layer in rows if layer.name in adapters]
        if not own:
            continue
        ranks[module] = rank = sum(adapter.rank for adapter in own)
        alphas[module] = own[0].scale * rank
        down, start = Stacked((rank, own[0].inputs)), 0
        up = Stacked((max(each.stop for each in rows.values()), rank))
        for adapter in own:
            down.parts[adapter.a], up.parts[adapter.b] = (
                (start, 0),
                (rows[adapter.part].start, start),
            )
            start += adapter.rank
        layout |= {f"{PREFIX}{module}.lora_A.weight": down, f"{PREFIX}{module}.lora_B.weight": up}
    kinds = {module.rpartition(".")[2] for module in ranks}
    everywhere = all(module in ranks for module in modules if module.rpartition(".")[2] in kinds)
    targets: str | list[str] = sorted(kinds) if everywhere else list(ranks)
    if family.endswith(("moe", "moe_text", "vl_text")):
        # PEFT would take a short name for an expert's layer, or for one of the vision tower.
        targets = "|".join(map(re.escape, ranks))
    return layout, {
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
