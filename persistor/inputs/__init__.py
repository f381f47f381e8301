"""Makes the arrays that are fed to a model. Importing these modules loads no TensorFlow."""
