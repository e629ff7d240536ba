"""The one table of operator cases, which feeds every generic test of the rules."""

from rule_cases import attention, internal, quantized, standard

CASES = [*standard.CASES, *quantized.CASES, *attention.CASES, *internal.CASES]
