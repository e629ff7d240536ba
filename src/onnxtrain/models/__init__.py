"""Where a model comes from, and how a decoder or an encoder is fed."""
