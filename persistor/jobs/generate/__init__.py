"""`persistor generate`: makes the fixtures that are out of date."""
