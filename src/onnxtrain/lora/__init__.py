"""LoRA: finding linear layers, attaching adapters to them, and merging the two."""
