"""The built-in trainer. Needs torch."""
