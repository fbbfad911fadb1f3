"""The fleet report: one page, or the same as JSON or CSV."""
