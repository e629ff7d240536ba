"""An objective each: how rows become a batch, the loss, the metrics, and what deploys."""

TASKS = {
    "causal-lm": "onnxtrain.tasks.causal_lm:CausalLM",
    "preference": "onnxtrain.tasks.preference:Preference",
    "classify": "onnxtrain.tasks.classify:Classify",
    "regress": "onnxtrain.tasks.regress:Regress",
    "embed": "onnxtrain.tasks.embed:Embed",
    "tag": "onnxtrain.tasks.tag:Tag",
}
"""By name, so that `--help` need not import them."""
FOR_IMAGES = {"classify": "onnxtrain.tasks.classify_images:ClassifyImages"}
