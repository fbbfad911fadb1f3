global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# To be notified, name your Alertmanager:
# alerting:
#   alertmanagers:
#     - static_configs:
#         - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: graphmill
    static_configs:
      - targets: ["scheduler:9464"]

  # Runs that cron, a CronJob or a person starts push their metrics here.
  - job_name: pushgateway
    honor_labels: true
    static_configs:
      - targets: ["pushgateway:9091"]
