# The job that compose.yaml schedules. Paths are those inside the containers.
name: nightly
sources: /models
output: /data/optimized
schedule: 30 2 * * *
timezone: UTC
report: /data/report.html
