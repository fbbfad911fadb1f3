"""The only code that writes to an output or removes from it, and that decides what it may touch."""
