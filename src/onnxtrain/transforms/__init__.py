"""Graph to graph: LoRA, unpacking, merging, losses and token packing."""
