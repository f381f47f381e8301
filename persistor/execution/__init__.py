"""Runs a GraphDef on TensorFlow: sessions, intermediates, repairs, and pieces of a graph."""
