# For `promtool test rules`. Time starts at 0, and each value lasts a minute.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 5m

tests:
  - name: a run that is overdue, by the latest that any source knows
    interval: 1m
    input_series:
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="late"}', values: 60x1700}
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="ok",job="a"}', values: 60x1700}
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="ok",job="b"}', values: 9000x1700}
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="never"}', values: 0x1700}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 25h}
      - expr: count by (alertname, fleet) (ALERTS{alertstate="firing"})
        eval_time: 27h
        exp_samples:
          - {labels: '{alertname="GraphmillNoRecentRun",fleet="late"}', value: 1}
          - {labels: '{alertname="GraphmillNeverRan",fleet="never"}', value: 1}

  - name: failures fire until a later run, from any source, is without them
    interval: 1m
    input_series:
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="f",job="a"}', values: 1x9 600x60}
      - {series: 'graphmill_fleet_new_failures{fleet="f",job="a"}', values: 0x9 2x60}
      - {series: 'graphmill_fleet_wrong_results{fleet="f",job="a"}', values: 0x9 1x60}
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="f",job="b"}', values: _x30 1800x30}
      - {series: 'graphmill_fleet_new_failures{fleet="f",job="b"}', values: _x30 0x30}
      - {series: 'graphmill_fleet_wrong_results{fleet="f",job="b"}', values: _x30 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 5m}
      - {expr: ALERTS, eval_time: 40m}
    alert_rule_test:
      - eval_time: 20m
        alertname: GraphmillNewFailures
        exp_alerts:
          - exp_labels: {fleet: f, severity: warning}
            exp_annotations: {summary: 2 model(s) of f newly failed; see the report.}
      - eval_time: 20m
        alertname: GraphmillVerificationFailed
        exp_alerts:
          - exp_labels: {fleet: f, severity: critical}
            exp_annotations:
              summary: >-
                A pass changed the answers of 1 model(s) of f.
                No wrong result was published; the report names the pass.

  - name: a stalled queue, unlike a long one or an empty one
    interval: 1m
    input_series:
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="idle"}', values: 1x200}
      - {series: 'graphmill_last_progress_timestamp_seconds{fleet="stuck"}', values: 0x200}
      - {series: 'graphmill_queued_jobs{fleet="stuck"}', values: 5x200}
      - {series: 'graphmill_running_jobs{fleet="stuck"}', values: 0x200}
      - {series: 'graphmill_last_progress_timestamp_seconds{fleet="long"}', values: 0+60x200}
      - {series: 'graphmill_queued_jobs{fleet="long"}', values: 900-1x200}
      - {series: 'graphmill_running_jobs{fleet="long"}', values: 4x200}
      - {series: 'graphmill_last_progress_timestamp_seconds{fleet="idle"}', values: 0x200}
      - {series: 'graphmill_queued_jobs{fleet="idle"}', values: 0x200}
      - {series: 'graphmill_running_jobs{fleet="idle"}', values: 0x200}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 110m}
      - expr: count by (alertname, fleet) (ALERTS{alertstate="firing"})
        eval_time: 130m
        exp_samples: [{labels: '{alertname="GraphmillQueueStalled",fleet="stuck"}', value: 1}]

  - name: faults that last, and silence
    interval: 1m
    input_series:
      - {series: 'graphmill_job_file_error{fleet="typo"}', values: 1x30}
      - {series: 'graphmill_run_error{fleet="outage"}', values: 1x30}
      - {series: 'graphmill_run_error{fleet="blip"}', values: 1x6 0x30}
    promql_expr_test:
      - expr: count by (alertname, fleet) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GraphmillCannotRun",fleet="typo"}', value: 1}
          - {labels: '{alertname="GraphmillCannotRun",fleet="outage"}', value: 1}
          - {labels: '{alertname="GraphmillMetricsMissing"}', value: 1}

  - name: a slower model, until a later run has none
    interval: 1m
    input_series:
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="a",job="old"}', values: 1x9}
      - {series: 'graphmill_fleet_flagged_models{fleet="a",job="old",flag="slower"}', values: 2x9}
      - {series: 'graphmill_fleet_flagged_models{fleet="a",job="new",flag="pinned"}', values: 1x9}
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="a",job="new"}', values: 0x4 9x4}
    promql_expr_test:
      - expr: count by (alertname, fleet) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{alertname="GraphmillModelSlower",fleet="a"}', value: 1}]
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 8m}

  - name: drift lasts a day, a lost saving until it is back, and unchecked results after a day
    interval: 1m
    input_series:
      - {series: 'graphmill_last_run_timestamp_seconds{fleet="f"}', values: 1+60x1700}
      - {series: 'graphmill_fleet_flagged_models{fleet="f",flag="drifted"}', values: 0x9 2x9 0x1700}
      - {series: 'graphmill_fleet_flagged_models{fleet="f",flag="lost_saving"}', values: 1x120 0x1600}
      - {series: 'graphmill_fleet_flagged_models{fleet="f",flag="unchecked"}', values: 1x1700}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="GraphmillDrift"}', value: 1}
          - {labels: '{alertname="GraphmillSavingLost"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20h
        exp_samples: [{labels: '{alertname="GraphmillDrift"}', value: 1}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 27h
        exp_samples: [{labels: '{alertname="GraphmillResultUnchecked"}', value: 1}]
