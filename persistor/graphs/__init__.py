"""Work on TensorFlow graphs."""
