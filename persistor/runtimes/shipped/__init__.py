"""Commands that come with persistor: a folder for each, whose `PROGRAM` says how to install it."""
