"""A ladder of small runs: laid out, trained, stored and turned into a plan."""
