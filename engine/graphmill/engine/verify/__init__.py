"""Checking that two models give the same answers."""
