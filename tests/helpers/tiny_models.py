"""Tiny random language models of each family, converted by the real genai builder."""

import contextlib
import io

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from onnxtrain.models import convert

VOCABULARY = 320
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GEMMA = {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 24}
_LONG_ROPE = {
    "rope_type": "longrope",
    "type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0 + 0.1 * i for i in range(8)],
    "long_factor": [2.0 + 0.5 * i for i in range(8)],
}

# Each family turns on what sets it apart, at sizes that short test rows reach.
FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    # The builder leaves out Mistral's window.
    "mistral": ("Mistral", {"sliding_window": None}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "gemma2": ("Gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("Gemma3Text", {**_GEMMA, "num_hidden_layers": 6}),
    # The builder writes an epsilon of 1e-6 for Phi-2, whatever its configuration says.
    "phi2": ("Phi", {"hidden_size": 128, "num_key_value_heads": 4, "layer_norm_eps": 1e-6}),
    "phi3": ("Phi3", {"original_max_position_embeddings": 128}),
    "phi3-long": ("Phi3", {"original_max_position_embeddings": 16, "rope_parameters": _LONG_ROPE}),
    "granite": (
        "Granite",
        {
            "tie_word_embeddings": True,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
    ),
}

_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_CONVOLUTIONS["conv_L_cache"] = 4
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_INTERLEAVED = _AXES | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "rope_parameters": _INTERLEAVED | {"partial_rotary_factor": 0.5},
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}

# Those with a "tower" also see images. The builder takes only their text decoder.
NEWER_FAMILIES = {
    "lfm2": ("Lfm2", {**_CONVOLUTIONS, "block_auto_adjust_ff_dim": False}),
    "lfm2-moe": ("Lfm2Moe", {**_CONVOLUTIONS, **_EXPERTS, "num_dense_layers": 1}),
    "qwen3.5": ("Qwen3_5", {**_DELTA_NET, "tower": {}}),
    "qwen3.5-moe": (
        "Qwen3_5Moe",
        {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 32, "tower": {}},
    ),
    "qwen2.5-vl": (
        "Qwen2_5_VL",
        {"rope_parameters": _AXES, "tower": {"fullatt_block_indexes": []}},
    ),
    "qwen3-vl": (
        "Qwen3VL",
        {
            "head_dim": 16,
            "rope_parameters": _INTERLEAVED,
            "tower": {"deepstack_visual_indexes": []},
        },
    ),
    "gpt-oss": (
        "GptOss",
        {
            "head_dim": 32,
            "sliding_window": 6,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,
        },
    ),
}
WHOLLY_CHECKED = [*NEWER_FAMILIES, "llama", "qwen3", "gemma3"]
GPU_BUILDS = [
    (family, precision, provider)
    for family in ("qwen3", "gemma3")
    for precision, provider in (("fp32", "webgpu"), ("int4", "cuda"))
]


def make_tokenizer(template=CHATML):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = "system user assistant what is the colour of a number plus equals red green blue answer"
    backend.train_from_iterator([words, *words.split()], trainer)
    return transformers.GPT2Tokenizer(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|pad|>",
        unk_token="<|pad|>",
        chat_template=template,
    )


def save_original(family, folder, **overrides):
    """Write a random Transformers model whose every weight, norms and biases too, matters."""
    config = configuration(family, **overrides)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("A_log"):  # So slow a decay that a state outlives a chunk.
                tensor.uniform_(-5, -1)
            elif isinstance(tensor, torch.nn.Parameter) or name.endswith("expert_bias"):
                tensor.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    if family == "gpt-oss":
        _store_experts_in_fp4(folder / "model.safetensors")
    return folder


def configuration(family, **overrides):
    prefix, options = (FAMILIES | NEWER_FAMILIES)[family]
    kind, options = getattr(transformers, f"{prefix}Config"), _COMMON | options | overrides
    if (tower := options.pop("tower", None)) is None:
        return kind(**options)
    tower = _TOWER | tower | {"out_hidden_size": options["hidden_size"]}
    tied = options.get("tie_word_embeddings", False)
    return kind(text_config=options, vision_config=tower, tie_word_embeddings=tied)


def auto_class(config):
    sees = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _store_experts_in_fp4(file):
    """The builder quantizes gpt-oss only from the form in which it is published."""
    import safetensors.torch  # It needs PyTorch, which the core's tests do without.

    tensors = safetensors.torch.load_file(file)
    sizes, exponent = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12]) / 2, -4
    for name, weight in list(tensors.items()):
        if ".experts." in name and name.endswith("_proj"):
            steps = weight.mT.unflatten(2, (-1, 32)) / 2**exponent
            nearest = (steps.abs()[..., None] - sizes).abs().argmin(-1)
            codes = (nearest + 8 * (steps < 0)).to(torch.uint8)
            tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
            tensors[f"{name}_scales"] = torch.full_like(codes[..., 0], 127 + exponent).contiguous()
            rounded = sizes[nearest] * steps.sign() * 2**exponent
            tensors[name] = rounded.flatten(2).mT.contiguous()
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


def build(original, folder, precision, options=(), provider="cpu"):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        convert.build(original, folder, precision, options, provider)
    return folder
