"""Whole jobs: a model folder, data, a loss and an export."""
