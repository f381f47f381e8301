"""Every kind of model behind one protocol.

`protocol` says what a job may ask of a model, and `opening` picks the kind: `frozen`, `checkpoint`,
`saved_model`, `function` or `keras`. All but Keras build on `graph`, and those with weights beside
the graph on `restored`. `freezing` puts weights into a graph. `library_settings` keeps a user's
settings from changing what any of them computes.
"""
