"""The op suite: a catalogue of small test graphs, each for one TensorFlow op in one dtype."""
