"""Which stored tensors are weights, what they are called, and choosing among them."""
