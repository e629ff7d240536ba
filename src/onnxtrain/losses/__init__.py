"""Losses as part of a graph."""
