"""The arrays that are fed to a model. Nothing here loads TensorFlow."""
