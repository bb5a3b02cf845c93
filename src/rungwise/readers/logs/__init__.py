"""Training logs of many trainers, read into one `RunLog` per run."""
