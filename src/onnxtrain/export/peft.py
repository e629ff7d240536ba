"""A run's LoRA as an adapter for PEFT."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from onnxtrain.files import write_json
from onnxtrain.graph.storage import Array
from onnxtrain.lora.adapters import Adapter, LoRA
from onnxtrain.lora.linears import Part

FAMILIES = {
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("phi", "phi3", "granite", "gpt2"),
}
"""Those whose layer names in Transformers are known to be the ones written here."""

_MODULES = {
    "phi": {"o_proj": "dense"},
    "phi3": dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")
    | dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj"),
}


def write_peft(
    target: Path,
    family: str,
    layers: Sequence[Part],
    adapters: Mapping[str, Adapter],
    parameters: Mapping[str, Array],
    lora: LoRA,
    base_name: str | None,
) -> None:
    """Where Transformers has one layer for several of ours, their adapters stack into one."""

    def module_of(layer: Part) -> str:
        scope, dot, last = layer.name.rpartition(".")
        return scope + dot + _MODULES.get(family, {}).get(last, last)

    tensors, ranks = {}, {}
    for module, group in itertools.groupby(layers, module_of):
        members = list(group)
        own = [adapters[layer.name] for layer in members if layer.name in adapters]
        if not own:
            continue
        ranks[module] = len(own) * lora.rank
        starts = [0, *itertools.accumulate(layer.end - layer.start for layer in members)]
        up = np.zeros((starts[-1], ranks[module]), np.float32)
        for index, adapter in enumerate(own):
            row = members.index(adapter.part)
            columns = slice(index * lora.rank, (index + 1) * lora.rank)
            up[starts[row] : starts[row + 1], columns] = parameters[adapter.b]
        down = np.concatenate([parameters[adapter.a] for adapter in own])
        tensors[f"base_model.model.{module}.lora_A.weight"] = down
        tensors[f"base_model.model.{module}.lora_B.weight"] = up
    safetensors.numpy.save_file(tensors, target / "adapter_model.safetensors", {"format": "pt"})
    kinds = {module.rpartition(".")[2] for module in ranks}
    everywhere = all(m in ranks for m in map(module_of, layers) if m.rpartition(".")[2] in kinds)
    stacked = {module: rank for module, rank in ranks.items() if rank != lora.rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "fan_in_fan_out": family == "gpt2",
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(kinds) if everywhere else list(ranks),
        "rank_pattern": stacked,
        "alpha_pattern": {m: lora.alpha * rank / lora.rank for m, rank in stacked.items()},
    }
    write_json(target / "adapter_config.json", config)
