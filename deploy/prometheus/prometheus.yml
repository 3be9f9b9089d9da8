# The configuration of the Prometheus in deploy/compose.yaml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yml]
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
scrape_configs:
  - job_name: margin-guard
    static_configs:
      - targets: ["guard:8002"]
