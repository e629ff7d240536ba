"""Once this is imported, PyTorch's exporter builds its table of operators only once."""

import copy
import functools

from torch.onnx._internal.exporter._registration import ONNXRegistry

_table = functools.cache(ONNXRegistry.from_torchlib)


def _copy_of_table(*arguments, **keywords):
    table = copy.copy(_table(*arguments, **keywords))
    table.functions = {target: [*found] for target, found in table.functions.items()}
    return table


ONNXRegistry.from_torchlib = staticmethod(_copy_of_table)
