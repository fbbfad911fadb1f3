"""Gates, which judge a candidate against its source."""
