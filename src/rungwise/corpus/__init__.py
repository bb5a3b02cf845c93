"""Text and token files, turned once into a memory map of token ids."""
