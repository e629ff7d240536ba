"""Loading, normalising and saving graphs, and the expressions that rules are written in."""
