"""What Transformers and PEFT call the layers of a model."""

import itertools
import re
from collections.abc import Iterable, Iterator

from onnxtrain.lora.linears import Part

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
OTHERS_KEY, LABELS_KEY = "onnxtrain_weights", "onnxtrain_labels"
"""In the configuration of a bundle's adapter: its whole weights, such as a head, and its labels."""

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


def modules_of(family: str, layers: Iterable[Part]) -> Iterator[tuple[str, dict[Part, slice]]]:
    """Each layer of Transformers', with ours that it is made of, and their rows of its weight."""

    def module_of(layer: Part) -> str:
        name = layer.name
        for pattern, replacement in FAMILIES.get(family, {}).items():
            name = re.sub(pattern, replacement, name)
        return name

    for module, group in itertools.groupby(layers, module_of):
        members = list(group)
        edges = [0, *itertools.accumulate(layer.end - layer.start for layer in members)]
        yield module, dict(zip(members, map(slice, edges, edges[1:]), strict=True))
