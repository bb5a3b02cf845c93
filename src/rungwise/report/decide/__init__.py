"""Sections of a report on the choices in `rungwise.decide`."""
