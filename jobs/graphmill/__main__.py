"""`python -m graphmill`."""

from graphmill.jobs.cli import main

main(prog_name="graphmill")
