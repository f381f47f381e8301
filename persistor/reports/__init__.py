"""Terminal, JSON, JUnit and HTML: each a function of the same results."""
