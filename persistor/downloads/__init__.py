"""Downloads published models and caches them. Nothing here loads TensorFlow.

A URL may hold a token, so every message and file name here uses `urls.public_url`.
"""
