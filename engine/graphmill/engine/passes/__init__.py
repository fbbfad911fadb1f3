"""The plugin host, and the chain of passes that it runs over a model."""
