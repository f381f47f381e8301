"""Fixtures in the formats of other test suites."""
