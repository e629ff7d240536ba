"""What a run leaves: adapters, merged models, stage folders and the report."""
