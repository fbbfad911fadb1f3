"""Loading, saving and walking a model. Large weights stay on disk."""
