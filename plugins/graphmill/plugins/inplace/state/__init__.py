"""State that a caller feeds back, kept in one buffer from call to call."""
