"""From a target and laws to a complete recipe."""
