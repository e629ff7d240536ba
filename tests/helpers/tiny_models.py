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
    prefix, options = FAMILIES[family]
    config = getattr(transformers, f"{prefix}Config")(**{**_COMMON, **options, **overrides})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def build(original, folder, precision, options=(), provider="cpu"):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        convert.build(original, folder, precision, options, provider)
    return folder
