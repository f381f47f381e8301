"""`persistor add`: appends a working entry to the manifest."""
