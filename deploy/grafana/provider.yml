apiVersion: 1
providers:
  - name: margin-guard
    type: file
    options:
      path: /etc/grafana/dashboards
