"""Types, counting, schedules and transfer rules: plain arithmetic that every layer shares."""
