"""Collects a tensor over a data set, and writes it for TensorBoard's projector."""

from persistor.embeddings.checkpoint import save_as_embedding
from persistor.embeddings.collecting import get_tensor_output
from persistor.embeddings.saving import save_embedding

__all__ = ["get_tensor_output", "save_as_embedding", "save_embedding"]
