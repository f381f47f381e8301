"""From a recipe to a fixture, and how a stored one stands to its recipe."""
