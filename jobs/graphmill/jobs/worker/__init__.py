"""The worker's side: one task, with the engine in a child process."""
