"""What a run has to do, and doing one task with the engine in a child process."""
