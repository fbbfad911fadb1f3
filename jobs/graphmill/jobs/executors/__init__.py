"""Where tasks run: on Ray, or on this machine alone."""
