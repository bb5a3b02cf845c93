"""What went wrong in a training run, judged from its logged curves."""
