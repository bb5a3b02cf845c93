"""Laws fitted to the user's runs, and the choice of the next runs."""
