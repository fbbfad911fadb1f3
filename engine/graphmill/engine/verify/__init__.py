"""Checking that two models give the same answers. `check.py` is the page to read first."""
