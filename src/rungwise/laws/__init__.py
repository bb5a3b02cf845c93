"""Published scaling laws: the formulas, and a catalogue of their sources, conventions and ranges."""
