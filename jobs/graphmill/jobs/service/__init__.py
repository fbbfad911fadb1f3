"""A run from start to end, and the scheduler that starts runs."""
