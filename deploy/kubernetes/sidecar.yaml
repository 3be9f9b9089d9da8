# The guard stands in front of your model server, in the same pod. Apply volumes.yaml first. Native
# sidecars need Kubernetes 1.29 or later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: guarded-model
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: margin-guard
      app.kubernetes.io/instance: guarded-model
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
      initContainers:
        - name: guard
          # This makes it a native sidecar, which starts first and stops last.
          restartPolicy: Always
          image: margin-guard:0.11.0
          args:
            - serve
            - /bundles/model
            # Set this to the model's name on your model server.
            - --name=model
            - --upstream=127.0.0.1:9001
            # Listen on every IPv6 and IPv4 address.
            - "--host=::"
            - --http-port=8000
            - --watch
            # The capture holds your users' inputs. Remove this line if you run no audits.
            - --capture=/capture
            # To act on the flag, add --on-brittle=reject, or --review-log=FILE on a volume.
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: guard-metrics, containerPort: 8002}
          # /readyz cannot work here: it waits for the model server, which waits for this probe.
          startupProbe:
            httpGet: {path: /livez, port: guard-metrics}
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
          # It also holds a copy of the model, so allow 100 MB plus six times the bundle's size.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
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
      containers:
        # Replace this container with your model server, which must serve gRPC on port 9001 and
        # leave 8000 to 8002 free. If it has only REST, give the guard
        # --upstream=http://127.0.0.1:9001.
        - name: model-server
          image: your-model-server:1.0
          lifecycle:
            # The model server stops before the guard, so it must wait for the last requests.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
      volumes:
        - name: bundles
          persistentVolumeClaim: {claimName: margin-guard-bundles, readOnly: true}
        - name: capture
          persistentVolumeClaim: {claimName: margin-guard-capture}
---
apiVersion: v1
kind: Service
metadata:
  name: guarded-model
spec:
  selector:
    app.kubernetes.io/instance: guarded-model
  ports:
    - {name: http, port: 8000, targetPort: 8000, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: 8001, appProtocol: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: guarded-model
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/instance: guarded-model
