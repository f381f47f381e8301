"""Finds the layer at fault in a converted model file, from that file and its source model alone.

The two models share no tensor names. `pairing` walks through the file, and pairs each of its
tensors with a tensor of the source by their values. The source's ops always get the file's own
values, so each pair shows the error of one layer, whatever went wrong before that layer.

`source` and `target` run the two models, and `target` estimates the error that the file's precision
explains. `locating` measures each layer against that estimate, and `symptoms` says what is wrong.
Only `causes`, `op_kinds` and `ranges` can be imported without loading TensorFlow.
"""
