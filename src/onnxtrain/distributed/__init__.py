"""Training on several ranks, on `torch.distributed`."""
