"""Run tables, as people save them, read into a `RunTable`."""
