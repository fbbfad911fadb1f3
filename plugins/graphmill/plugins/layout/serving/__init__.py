"""Running `NAME.sharded/` with one process for each rank."""
