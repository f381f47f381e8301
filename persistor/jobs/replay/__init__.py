"""`persistor replay`: runs each stored graph on its stored inputs."""
