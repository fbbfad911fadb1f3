"""Doing one task with the engine in a child process."""
