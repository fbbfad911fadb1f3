"""The user's real requests, and the ways of calling a model that follow from them."""
