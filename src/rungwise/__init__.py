"""The recipe for a language-model pre-training run, with its uncertainty."""
