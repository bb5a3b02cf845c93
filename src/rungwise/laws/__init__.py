"""Published scaling laws: formulas, and a catalogue of their sources, conventions and ranges."""
