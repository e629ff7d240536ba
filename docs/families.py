"""Writes the table in docs/models.md from the tests' models: python docs/families.py"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))

import tiny_models
from language import LORA, open_model

from onnxtrain.graph.walk import INTERNAL
from onnxtrain.lora.linears import mixtures_of
from onnxtrain.runtime.compute import Compute

PAGE = Path(__file__).with_name("models.md")
_START, _END = "<!-- Written by families.py, from here -->", "<!-- to here -->"
_KERNELS = {
    "Linear": "int8 matmuls",
    "ExpertLinear": "int8 experts",
    "CausalAttention": "attention",
    "CausalConv": "convolutions",
    "DeltaRule": "the delta rule",
}
_BLOCKS = {
    "self_attn": "attention",
    "linear_attn": "linear attention",
    "conv": "the convolutions' projections",
    "mlp": "feed-forward layers",
}


def _row(family, folder):
    model = open_model(folder, (), LORA, compute=Compute.named("cpu", "int8"))
    nodes = [
        node for stage in model.program.stages[:-1] for node in stage.template.forward.graph.nodes
    ]
    ours = {node.op_type for node in nodes if node.domain == INTERNAL}
    adapted = {part for name in model.tuning.adapters for part in name.split(".")}
    trains = ", ".join(words for block, words in _BLOCKS.items() if block in adapted)
    if mixtures_of(model.task.model.model().graph):
        trains += "; not experts or routers"
    providers = [each[2] for each in tiny_models.GPU_BUILDS if each[0] == family]
    checks = ["Transformers", "genai"]
    checks += ["the stock runtime", "int8"] * (family in tiny_models.WHOLLY_CHECKED)
    cells = [
        f"`{family}`",
        trains,
        ", ".join(words for operator, words in _KERNELS.items() if operator in ours),
        ", ".join(["cpu", *providers]),
        ", ".join(checks),
    ]
    return f"| {' | '.join(cells)} |"


def page(built):
    """`built` gives a family's int4 folder."""
    heading = ["| Family | LoRA trains | Kernels | Builds | Checked against |", "|---" * 5 + "|"]
    rows = [_row(each, built(each)) for each in tiny_models.FAMILIES | tiny_models.NEWER_FAMILIES]
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(_START)
    return "\n".join([before + _START, "", *heading, *rows, "", _END + rest.partition(_END)[2]])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:

        def build(family):
            original = tiny_models.save_original(family, Path(scratch, family))
            return tiny_models.build(original, original / "int4", "int4")

        PAGE.write_text(page(build), encoding="utf-8")
