# The rules read gauges, so they work alike for a scheduler, a Pushgateway and a text file.
# 26 hours suits a daily job: change it in both of the first two rules for another schedule.
groups:
  - name: graphmill
    rules:
      - alert: GraphmillNoRecentRun
        expr: time() - max by (fleet) (graphmill_last_run_timestamp_seconds > 0) > 26 * 3600
        labels: {severity: warning}
        annotations:
          summary: No run of {{ $labels.fleet }} has finished for over a day.

      - alert: GraphmillNeverRan
        expr: max by (fleet) (graphmill_last_run_timestamp_seconds) == 0
        for: 26h
        labels: {severity: warning}
        annotations:
          summary: No run of {{ $labels.fleet }} has ever finished.

      # A source that holds an older run's figures must not keep the next alerts firing.
      - record: graphmill:latest_run:timestamp_seconds
        expr: >-
          graphmill_last_run_timestamp_seconds
          == on (fleet) group_left max by (fleet) (graphmill_last_run_timestamp_seconds)

      - alert: GraphmillNewFailures
        expr: >-
          max by (fleet) (graphmill_fleet_new_failures and graphmill:latest_run:timestamp_seconds)
          > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} model(s) of {{ $labels.fleet }} newly failed; see the report."

      - alert: GraphmillVerificationFailed
        expr: >-
          max by (fleet) (graphmill_fleet_wrong_results and graphmill:latest_run:timestamp_seconds)
          > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            A pass changed the answers of {{ $value }} model(s) of {{ $labels.fleet }}.
            No wrong result was published; the report names the pass.

      - alert: GraphmillModelSlower
        expr: >-
          max by (fleet) (
            graphmill_fleet_flagged_models{flag="slower"}
            and ignoring (flag) graphmill:latest_run:timestamp_seconds
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} published model(s) of {{ $labels.fleet }} measured slower than the source.
            The report names them, and `graphmill rollback` restores what was there before.

      - alert: GraphmillSavingLost
        expr: >-
          max by (fleet) (
            graphmill_fleet_flagged_models{flag="lost_saving"}
            and ignoring (flag) graphmill:latest_run:timestamp_seconds
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} model(s) of {{ $labels.fleet }} cost much more to serve than they did.
            The report says why.

      # Only the run that finds the drift counts it, so the alert is kept up for a day.
      - alert: GraphmillDrift
        expr: >-
          max by (fleet) (max_over_time((
            graphmill_fleet_flagged_models{flag="drifted"}
            and ignoring (flag) graphmill:latest_run:timestamp_seconds
          )[1d:1m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} served model(s) of {{ $labels.fleet }} failed on new requests, and were
            built again. The traffic has changed.

      - alert: GraphmillResultUnchecked
        expr: >-
          max by (fleet) (
            graphmill_fleet_flagged_models{flag="unchecked"}
            and ignoring (flag) graphmill:latest_run:timestamp_seconds
          ) > 0
        for: 26h
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} served model(s) of {{ $labels.fleet }} can no longer be judged, so drift
            would go unseen. Their samples may have expired.

      # Twice the default limits.time: by then even the slowest attempt has ended.
      - alert: GraphmillQueueStalled
        expr: >-
          max by (fleet) (
            time() - graphmill_last_progress_timestamp_seconds
            and graphmill_queued_jobs + graphmill_running_jobs > 0
          ) > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.fleet }} has work, and none has ended for two hours; check Ray."

      - alert: GraphmillCannotRun
        expr: max by (fleet) (graphmill_run_error > 0 or graphmill_job_file_error > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The job file, storage or cluster of {{ $labels.fleet }} is at fault; see the log.

      - alert: GraphmillMetricsMissing
        expr: up{job="graphmill"} == 0 or absent(graphmill_last_run_timestamp_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Graphmill's metrics are not arriving, so its other alerts cannot fire.
