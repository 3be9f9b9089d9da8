# Audits the captured inputs each day. The job writes its metrics to the capture's volume, and the
# servers export them from there. It needs volumes.yaml, and servers that run with --capture.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: margin-guard-audit
spec:
  schedule: "17 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 43200
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # Exit code 1 is a failed audit, and 2 is bad input. A retry would change neither.
          - action: FailJob
            onExitCodes: {operator: In, values: [1, 2]}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            fsGroup: 10001
            # Otherwise each mount would make the captured inputs readable by the group.
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: audit
              image: margin-guard-calibrate:0.11.0
              args: [audit, /bundles/model, /capture, --metrics-file=/capture/audit.prom]
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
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
                - {name: scratch, mountPath: /tmp}
          volumes:
            - name: bundles
              persistentVolumeClaim: {claimName: margin-guard-bundles, readOnly: true}
            - name: capture
              persistentVolumeClaim: {claimName: margin-guard-capture}
            - name: scratch
              emptyDir: {sizeLimit: 1Gi}
