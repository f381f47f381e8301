"""Fetches and caches published models. Nothing here loads TensorFlow."""
