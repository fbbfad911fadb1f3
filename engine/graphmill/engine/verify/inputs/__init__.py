"""Generating inputs that a model accepts, from what its graph says about them."""
