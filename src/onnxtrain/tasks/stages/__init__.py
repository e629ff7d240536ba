"""A model's stages as folders, which any language with the runtime can train."""
