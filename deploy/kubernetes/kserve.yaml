# The guard as a KServe transformer, in front of your predictor. It needs volumes.yaml.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  # Clients call the model by this name, and the guard calls the predictor by it.
  name: guarded-model
spec:
  # Replace it with yours.
  predictor:
    model:
      modelFormat: {name: onnx}
      protocolVersion: v2
      storageUri: pvc://your-models/guarded-model
  transformer:
    minReplicas: 2
    labels:
      app.kubernetes.io/name: margin-guard
    annotations:
      prometheus.io/scrape: "true"
      prometheus.io/port: "8002"
    containers:
      - name: kserve-container
        image: margin-guard:0.10.0
        # KServe appends --model_name, --predictor_host and --http_port 8080.
        args:
          - serve
          - /mnt/models/model
          # KServe does not pass on the predictor's protocolVersion. Without this line it is v1.
          - --predictor_protocol=v2
          # Every address of IPv6 and IPv4.
          - "--host=::"
          - --watch
          - --drain-seconds=10
          # To act on the flag, add --on-brittle=reject, say.
        env:
          # KServe mounts this at /mnt/models. It can also download a bucket's folder to there.
          - {name: STORAGE_URI, value: "pvc://margin-guard-bundles"}
        # Knative allows one port, so the probes use it too.
        ports:
          - {containerPort: 8080, protocol: TCP}
        startupProbe:
          httpGet: {path: /v2/health/live, port: 8080}
          periodSeconds: 2
          failureThreshold: 90
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8080}
          periodSeconds: 2
          timeoutSeconds: 2
          failureThreshold: 3
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8080}
          timeoutSeconds: 5
        # It holds a copy of the model, so allow 100 MB plus six times the bundle.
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
          seccompProfile: {type: RuntimeDefault}
