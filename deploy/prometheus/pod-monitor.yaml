# For the Prometheus Operator, which does not read the pods' prometheus.io annotations.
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
