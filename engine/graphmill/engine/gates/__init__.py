"""Gates, which judge a candidate against its source, and blame for the ones that fail."""
