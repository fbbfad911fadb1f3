"""For plugin authors: the template, and what the installed plugins offer."""
