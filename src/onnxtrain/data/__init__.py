"""Data files, chat templates and batches."""
