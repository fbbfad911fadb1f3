"""A model as data: its files, graphs, tensors and operators. Weights stay on disk."""
