"""What a run shows people: a page, and events for TensorBoard."""
