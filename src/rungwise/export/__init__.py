"""A plan, written as a trainer's own config."""
