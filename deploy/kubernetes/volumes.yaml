# One volume holds the bundle, and the other the captured inputs. Copy your bundle into the first,
# as model/. The replicas and the audit share both, so they need a storage class that several nodes
# can mount. If you apply more than one of the other manifests, give each its own volumes.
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
