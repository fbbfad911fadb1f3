"""Prometheus metrics: what is counted, and how it leaves the process."""
