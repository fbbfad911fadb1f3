"""Fusions into standard operators. Each declines where the model's opset lacks its operator."""
