"""Opens models of Keras 1, 2 and 3, from files or as live objects in memory."""

from persistor.models.keras.files import is_keras_file
from persistor.models.keras.loading import is_keras_model, open_keras_file, open_keras_model
from persistor.models.keras.model import KerasModel

__all__ = ["KerasModel", "is_keras_file", "is_keras_model", "open_keras_file", "open_keras_model"]
