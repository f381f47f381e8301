"""Runs a converted model on a golden's inputs, and makes its outputs comparable with the golden's.

`engines` open the files. `feeding` and `fetching` pair the tensors, through `pairing`, and adapt
them, through `shapes` and `dtypes`. `hints` looks at values, but only for a message. `judging` and
`pooling` give the verdicts, and `proposals` the thresholds. Only one engine loads TensorFlow.
"""
