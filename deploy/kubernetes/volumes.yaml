# Copy your bundle into the first, as model/. Replicas and the audit share both, so they need a
# storage class that several nodes can mount.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: margin-guard-bundles
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: margin-guard-capture
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Gi}
