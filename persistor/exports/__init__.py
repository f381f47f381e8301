"""Fixtures in the layouts of other test suites: a file for each."""
