"""Keeps a user's settings of TensorFlow and Keras from changing what a model computes."""

from persistor.models.library_settings.loading import default_libraries

__all__ = ["default_libraries"]
