"""Runs tasks in warm workers, so that a crash or a hang costs one task."""
