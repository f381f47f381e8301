"""Wrong kernels, which the conformance suite must tell from right ones."""
