"""A run's LoRA as an adapter for PEFT."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from onnxtrain.files import write_json
from onnxtrain.graph.storage import Array
from onnxtrain.lora.adapters import Adapter, LoRA
from onnxtrain.lora.linears import Part

_LFM2 = {"o_proj": "out_proj", r"mlp\.": "feed_forward.", r"moe\.router": "feed_forward.gate"}
_LFM2 |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_DELTA_NET = {r"(?<=linear_attn\.)(qkv|[zab])_proj": r"in_proj_\1"}
_SHARED_EXPERT = {r"mlp\.": "mlp.shared_expert.", "shared_expert_gate": "mlp.shared_expert_gate"}
_BESIDE_A_TOWER = {r"^model\.": "model.language_model."}

FAMILIES: dict[str, dict[str, str]] = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "granite", "gpt2")},
    **{name: {} for name in ("gemma", "gemma2", "gemma3_text")},
    "phi": {"o_proj": "dense"},
    "phi3": {r"\b[qkv]_proj": "qkv_proj", r"\b(gate|up)_proj": "gate_up_proj"},
    "gptoss": {r"moe\.router": "mlp.router"},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT | {r"moe\.router": "mlp.gate"},
    "qwen2_5_vl_text": _BESIDE_A_TOWER,
    "qwen3_vl_text": _BESIDE_A_TOWER,
}
"""Those whose layer names in Transformers are known, with the replacements that give them."""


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
        name = layer.name
        for pattern, replacement in FAMILIES.get(family, {}).items():
            name = re.sub(pattern, replacement, name)
        return name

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
    targets: str | list[str] = sorted(kinds) if everywhere else list(ranks)
    if family.endswith(("moe", "moe_text", "vl_text")):
        # PEFT would take a short name for an expert's layer, or for one of the vision tower.
        targets = "|".join(map(re.escape, ranks))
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
        "target_modules": targets,
        "rank_pattern": stacked,
        "alpha_pattern": {m: lora.alpha * rank / lora.rank for m, rank in stacked.items()},
    }
    write_json(target / "adapter_config.json", config)
