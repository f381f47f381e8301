"""Mutation tests of the op suite. A *mutant* is a wrong kernel, which some case must catch."""
