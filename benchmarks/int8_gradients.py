"""How near the gradients through MiniLM's int8 file are to those through its float file.

Usage: python benchmarks/int8_gradients.py
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxtrain

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = ("onnx/model.onnx", "onnx/model_quantized.onnx")
SENTENCES = [
    "My card still has not arrived, and it has been two weeks.",
    "Why was I charged twice for the same coffee?",
    "The lighthouse keeper climbed the stairs before every storm.",
    "How do I change my PIN?",
    "A transfer to my landlord is pending, although the money has left my account.",
    "Bread rises faster in a warm kitchen.",
    "Which currencies can I hold?",
    "The committee put off its decision until the figures for March were in.",
]


def batch():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(SENTENCES)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}


def gradients(file, inputs, lora):
    """Both files get the same output gradients, and the same nonzero LoRA matrices."""
    module = onnxtrain.Module(hf_hub_download(REPOSITORY, file), lora=lora).eval()
    random = np.random.default_rng(0)
    for name in sorted(module.parameters) if lora else ():
        module.parameters[name][...] = random.normal(0, 0.02, module.parameters[name].shape)
    outputs, saved = module.forward(inputs)
    dy = random.normal(size=outputs["last_hidden_state"].shape)
    module.backward(saved, {"last_hidden_state": dy * inputs["attention_mask"][..., None]})
    return module.gradients


def main():
    inputs = batch()
    for title, lora in (("Biases and norms", None), ("LoRA matrices", onnxtrain.LoRA())):
        exact, int8 = (gradients(file, inputs, lora) for file in FILES)
        # Softmax ignores a key's bias, so its gradient is rounding noise in either file.
        names = [name for name in int8 if not name.endswith("key.bias")]
        cosines = [
            np.vdot(exact[n], int8[n]) / (np.linalg.norm(exact[n]) * np.linalg.norm(int8[n]))
            for n in names
        ]
        print(
            f"{title}: median cosine {np.median(cosines):.3f}, least {min(cosines):.3f}, "
            f"over {len(cosines)} tensors"
        )


if __name__ == "__main__":
    main()
