"""Opens every kind of model as an object with the same methods, the `Model` protocol.

`protocol` says what a job may ask of a model, and `opening` chooses the class for a path or object:

- `graph`: a frozen graph. It is the base of every other kind except Keras.
- `restored` and `saved_model`: checkpoints and SavedModels, whose weights are in separate files.
- `function`: a `tf.function`.
- `keras`: a Keras model.

`restoring` reads the values of variables and tables, and `freezing` puts them into the graph.
`library_settings` keeps a user's global settings from changing what a model computes.
"""
