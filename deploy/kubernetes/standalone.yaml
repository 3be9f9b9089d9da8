# The guard runs the model itself. Apply volumes.yaml first.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: margin-guard
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: margin-guard
      app.kubernetes.io/instance: margin-guard
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # A Service named "guard" would otherwise set GUARD_PORT to an address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        # Many shared volumes ignore fsGroup. On those, give the capture's folder to user 10001.
        fsGroup: 10001
        # Otherwise each mount would make the captured inputs readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: guard
          image: margin-guard:0.11.0
          args:
            - serve
            - /bundles/model
            # Listen on every IPv6 and IPv4 address.
            - "--host=::"
            - --http-port=8000
            - --watch
            - --drain-seconds=10
            # The capture holds your users' inputs. Remove this line if you run no audits.
            - --capture=/capture
            # To act on the flag, add --on-brittle=reject, or --review-log=FILE on a volume.
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: guard-metrics, containerPort: 8002}
          startupProbe:
            httpGet: {path: /readyz, port: guard-metrics}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: guard-metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: guard-metrics}
            timeoutSeconds: 5
          # The guard reads its memory limit, and makes requests wait to stay under it.
          resources:
            # Give whole cores: the thread count follows the limit, and a fraction is throttled.
            requests: {cpu: "2", memory: 1Gi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: bundles, mountPath: /bundles, readOnly: true}
            - {name: capture, mountPath: /capture}
      volumes:
        - name: bundles
          persistentVolumeClaim: {claimName: margin-guard-bundles, readOnly: true}
        - name: capture
          persistentVolumeClaim: {claimName: margin-guard-capture}
---
apiVersion: v1
kind: Service
metadata:
  name: margin-guard
spec:
  selector:
    app.kubernetes.io/instance: margin-guard
  ports:
    - {name: http, port: 8000, targetPort: 8000, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: 8001, appProtocol: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: margin-guard
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/instance: margin-guard
