# For the Prometheus Operator, which does not read the pods' prometheus.io annotations.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: margin-guard
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: margin-guard
  podMetricsEndpoints:
    - port: guard-metrics
      interval: 15s
