"""Puts a model's variables and tables into its graph, so that the graph stands alone.

A Session's or a saved model's graph has its calls inlined, and is cut down to what lies between
the fed tensors and the outputs. The variables and tables that remain are read: from the user's
Session (`session`), or from one of our own in which the model's restore and init ops have run
(`restoring`). Each variable's handle is then followed through branches, loops and functions
(`variables`). If all its users only read it, it becomes a constant, and each reader its twin for
values: ResourceGather becomes GatherV2. If any writes it, it stays a variable, and is given its
stored value at the start of every run. A table is filled from constants before its first use
(`tables`). In a graph built to train, dropout that no input controls is bypassed (`dropout`), and
what else remains of training is reported (`training_mode`). A concrete function, and so a Keras
model, has its variables replaced by TensorFlow's own converter (`function`), which drops updates:
one whose new value would reach the outputs is refused.
"""
