"""`persistor export`: writes fixtures in another suite's layout."""
