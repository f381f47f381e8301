"""`persistor split`: makes a fixture of each distinct op of a model, with its real values."""
