"""One module for each comparison. The module's name is the word that users write in `compare`."""
