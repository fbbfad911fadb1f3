"""From a job and its state to the tasks of one run."""
