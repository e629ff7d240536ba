"""Write one of the models into a folder: NAME TARGET [SOURCE]."""

import shutil
import sys
import tempfile
from pathlib import Path

import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.inputs.widening import widen
from examples import resnet18
from onnxtrain.models import convert
from tests.helpers import reference, tiny_models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def smol(target, precision="int4"):
    names = ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "config.json"]
    files = [hf_hub_download(SMOL, name) for name in [*names, "generation_config.json"]]
    convert.build(Path(files[0]).parent, target, precision)


def smol_fp32(target):
    smol(target, "fp32")


def smol_float(target, int4):
    """The Transformers model that holds the int4 model's own weights."""
    reference.transformers_model(SMOL, int4).save_pretrained(target)
    transformers.AutoTokenizer.from_pretrained(int4).save_pretrained(target)


def minilm(target):
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copyfile(file, target / "model.onnx")


def resnet(target):
    onnx.save(resnet18.load(), target / "model.onnx")


def phi3(target):
    with tempfile.TemporaryDirectory() as scratch:
        widen(build_phi3(Path(scratch), heads=2, layers=32), target, 16)


def build_phi3(folder, heads, layers):
    """A random int4 model in Phi-3-mini's proportions, which has 32 heads and 32 layers."""
    config = transformers.Phi3Config(
        vocab_size=32064,
        hidden_size=96 * heads,
        intermediate_size=256 * heads,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        sliding_window=2047,
        **_SPECIAL_TOKENS,
    )
    _save_random(config, folder / "float")
    convert.build(folder / "float", folder / "int4")
    return folder / "int4"


def llama_float(target):
    """With BLOOM's vocabulary, and a head that is tied to the embedding, as BLOOM's is."""
    config = transformers.LlamaConfig(
        vocab_size=250_880,
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=16,
        num_hidden_layers=4,
        tie_word_embeddings=True,
        **_SPECIAL_TOKENS,
    )
    _save_random(config, target)


def llama(target, original):
    convert.build(original, target, "fp32")


def hybrid_float(target):
    """The first layers of Qwen3.5-0.8B's text decoder, which has 24."""
    layers = 18
    sizes = {"vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    sizes |= {f"linear_num_{side}_heads": 16 for side in ("key", "value")}
    sizes |= {f"linear_{side}_head_dim": 128 for side in ("key", "value")}
    rotary = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    config = tiny_models.configuration(
        "qwen3.5",
        **sizes,
        num_hidden_layers=layers,
        layer_types=[f"{'full' if n % 4 == 3 else 'linear'}_attention" for n in range(layers)],
        rope_parameters=rotary | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        max_position_embeddings=4096,
        tie_word_embeddings=True,
    )
    _save_random(config, target, transformers.AutoTokenizer.from_pretrained(SMOL))


def experts_float(target):
    """The first layers of LFM2-8B-A1B, which has 24. The first two have no experts."""
    layers = 7
    config = transformers.Lfm2MoeConfig(
        vocab_size=65536,
        hidden_size=2048,
        intermediate_size=7168,
        moe_intermediate_size=1792,
        num_experts=32,
        num_experts_per_tok=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_dense_layers=2,
        num_hidden_layers=layers,
        layer_types=["full_attention" if index % 4 == 2 else "conv" for index in range(layers)],
        max_position_embeddings=4096,
        **_SPECIAL_TOKENS,
    )
    _save_random(config, target, transformers.AutoTokenizer.from_pretrained(SMOL))


def int4(target, original):
    convert.build(original, target)


def _save_random(config, folder, tokenizer=None):
    torch.manual_seed(0)
    # In the layout that is computed with. Stacking experts as they load would double PEFT's peak.
    model = tiny_models.auto_class(config).from_config(config)
    model.save_pretrained(folder, save_original_format=False)
    (tokenizer or tiny_models.make_tokenizer()).save_pretrained(folder)


if __name__ == "__main__":
    makers = (smol, smol_fp32, smol_float, minilm, resnet, phi3, llama_float, llama)
    makers += (hybrid_float, experts_float, int4)
    {maker.__name__: maker for maker in makers}[sys.argv[1]](*map(Path, sys.argv[2:]))
