"""Writes docs/operators.md from the rules: python docs/operators.py"""

import textwrap
from pathlib import Path

from onnxtrain.autodiff.registry import PIECEWISE_CONSTANT, RULES, expanded_operators
from onnxtrain.graph.walk import INTERNAL

PAGE = Path(__file__).with_suffix(".md")
_START, _END = "<!-- Written by operators.py, from here -->", "<!-- to here -->"


def _names(operators):
    return ", ".join(f"`{name}`" for name in sorted(operators) if not name.startswith(INTERNAL))


def _family(operator):
    rule = RULES[operator]
    return (rule.gradient or rule.formula).__module__.rpartition(".")[2].replace("_", " ")


def table():
    families = {}
    for operator in RULES:
        if not operator.startswith(INTERNAL):
            families.setdefault(_family(operator), []).append(operator)
    families.setdefault("bodies", []).extend(expanded_operators())
    families["through the standard's function body"] = families.pop("bodies")
    rows = [
        f"| {family.capitalize()} | {_names(each)} |" for family, each in sorted(families.items())
    ]
    flat = textwrap.fill(f"These have a derivative of zero: {_names(PIECEWISE_CONSTANT)}.", 104)
    return "\n".join(["| Family | Operators |", "|---|---|", *rows, "", flat])


def page():
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(_START)
    return f"{before}{_START}\n\n{table()}\n\n{_END}{rest.partition(_END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
