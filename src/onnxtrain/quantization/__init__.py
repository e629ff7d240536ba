"""Recognising quantized operators, differentiating through them, and dequantizing."""
