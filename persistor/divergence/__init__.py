"""Finds the op at which a runtime, or a changed model, parts from a golden."""
