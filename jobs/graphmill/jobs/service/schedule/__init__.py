"""Running jobs at the times that their files name."""
