"""An objective each: how rows become a batch, the loss, the metrics, and what deploys."""

TASKS = {
    "causal-lm": "onnxtrain.tasks.causal_lm:CausalLM",
    "classify": "onnxtrain.tasks.classify:Classify",
}
"""By name, so that `--help` need not import them."""
