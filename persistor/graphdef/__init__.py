"""Pure work on a GraphDef: nodes, naming, slicing, functions, fingerprints, effects."""
