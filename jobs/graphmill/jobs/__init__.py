"""Many models: the command line, job files, stores, the queue, Ray, metrics and reports."""
