"""Proved types, shapes and small integer values."""
