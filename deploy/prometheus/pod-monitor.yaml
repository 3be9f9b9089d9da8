# Apply this if you use the Prometheus Operator, which does not read the pods' prometheus.io
# annotations. Also make rules.yml the `spec` of a PrometheusRule, with the same `release` label.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: margin-guard
  labels:
    # kube-prometheus-stack selects only monitors that carry the name of its Helm release.
    release: kube-prometheus-stack
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: margin-guard
  podMetricsEndpoints:
    - port: guard-metrics
      interval: 15s
    # A KServe transformer declares only the port that it serves on.
    - interval: 15s
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_component, __meta_kubernetes_pod_container_name]
          regex: transformer;kserve-container
        - action: replace
          sourceLabels: [__address__]
          regex: (.+):\d+
          replacement: $1:8002
          targetLabel: __address__
