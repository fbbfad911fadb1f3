apiVersion: 1
providers:
  - name: Graphmill
    type: file
    options:
      path: /etc/grafana/dashboards
