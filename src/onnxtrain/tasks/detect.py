"""Telling which task a model is for."""

from onnxtrain.graph import storage
from onnxtrain.tasks.model_folder import GENAI_CONFIG, ModelFolder
from onnxtrain.tasks.settings import TaskName


def detect(folder: ModelFolder) -> TaskName:
    if (folder.graph.parent / GENAI_CONFIG).exists():
        return "causal-lm"
    graph = storage.load(folder.graph).graph
    for weight in graph.initializers.values():
        weight.const_value = (
            None  # A graph has cycles, so it would hold them until it is collected.
        )
    if any(str(value.name).startswith("past") for value in graph.inputs):
        return "causal-lm"
    # A masked language model also has logits for each token, but it can see the answers.
    masked = any(
        "Masked" in name for name in folder.config("config.json").get("architectures") or ()
    )
    logits = [value.shape for value in graph.outputs if value.name == "logits"]
    per_token = bool(logits) and (logits[0] is None or len(logits[0]) == 3)
    return "causal-lm" if per_token and not masked else "classify"
