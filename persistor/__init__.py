"""Exact, reproducible golden test fixtures from TensorFlow models."""
