"""`persistor check`: holds today's models against their goldens."""
