"""Published scaling laws, each in its own conventions."""
