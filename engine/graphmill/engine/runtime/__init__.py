"""Running models: sessions, targets, timing and child processes."""
