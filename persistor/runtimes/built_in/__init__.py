"""A file for each runtime that comes with persistor. Its name is the word after `--runtime`."""
