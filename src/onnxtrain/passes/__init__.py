"""Rewrites of a graph, before and after it is differentiated."""
