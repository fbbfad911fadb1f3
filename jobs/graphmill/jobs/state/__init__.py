"""What is kept in the store between runs: the queue, its claims and the last runs."""
