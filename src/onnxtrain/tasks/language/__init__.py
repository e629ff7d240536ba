"""Causal language models: training, scoring, generating and exporting."""
