# The guard runs as a KServe transformer, in front of your predictor. Clients keep their URL, and
# may use v1 or v2. Apply volumes.yaml first. The tests run these arguments between KServe's own
# clients and its model server, but KServe's controller has not run.
#
# To serve gRPC: Knative routes one port, so declare 8001 with the name h2c in place of 8080, and
# point the probes at it as `grpc` probes.
#
# To keep a capture: mount margin-guard-capture, and add --capture. First turn on Knative's features
# for writable persistent volumes.
#
# To share the predictor's pod: add the guard to the predictor's `containers` under the name
# transformer-container, with the bundle on a volume of its own. KServe appends no arguments there,
# so give --model_name, --http_port=8080 and --predictor_host=localhost:8085, and move the predictor
# to port 8085. If the predictor uses 8001 or 8002, as Triton does, move the guard's ports with
# --grpc_port and --metrics-port.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  # Clients call the model by this name, and the guard calls the predictor by it.
  name: guarded-model
spec:
  # Replace this predictor with yours.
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
        image: margin-guard:0.11.0
        # KServe appends --model_name, --predictor_host and --http_port 8080, so leave out --name,
        # --upstream and --http-port.
        args:
          - serve
          - /mnt/models/model
          # KServe does not pass on the predictor's protocolVersion. Give v1, which is the default,
          # v2 for Triton or MLServer, or grpc-v2 for a predictor that serves gRPC.
          - --predictor_protocol=v2
          # Listen on every IPv6 and IPv4 address.
          - "--host=::"
          - --watch
          - --drain-seconds=10
          # To act on the flag, add --on-brittle=reject.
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
        # The guard holds a copy of the model, so allow 100 MB plus six times the bundle's size.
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
