"""models.yaml to frozen Recipe values. Nothing here loads TensorFlow."""
