"""Cutting a graph into stages, and a model into models that train alone."""
