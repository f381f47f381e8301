"""A file for each kind of comparison. Its name is the word after `compare:`."""
