"""Choices that ladders settle: variants, sparsity, schedules and downstream scores."""
