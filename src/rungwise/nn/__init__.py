"""Helpers for the user's own PyTorch loop. Needs torch."""
