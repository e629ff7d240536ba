"""Optimizers, schedules, checkpoints and the loop."""
