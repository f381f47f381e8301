"""Every kind of model behind one protocol. `persistor.models.opening` picks the kind."""
