"""Transformers' trainers on onnxruntime. The names in `__all__` are public."""

from onnxtrain import versions as _versions

_versions.require("transformers")

from onnxtrain.transformers.arguments import ORTSeq2SeqTrainingArguments, ORTTrainingArguments
from onnxtrain.transformers.trainers import ORTSeq2SeqTrainer, ORTTrainer

__all__ = ["ORTSeq2SeqTrainer", "ORTSeq2SeqTrainingArguments", "ORTTrainer", "ORTTrainingArguments"]
