# A run each night, on the cluster of raycluster.yaml.
# KubeRay's own RayCronJob is not used, since it cannot forbid overlapping runs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: graphmill-nightly
spec:
  schedule: 30 2 * * *
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 43200
  jobTemplate:
    spec:
      backoffLimit: 0
      # This deadline ends only the submitting pod. `timeout`, below, ends the run itself.
      activeDeadlineSeconds: 84600
      template:
        spec:
          restartPolicy: Never
          securityContext:
            {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: submit
              image: graphmill:0.3.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              command: [ray, job, submit, --address, "http://graphmill-head-svc:8265", --]
              args: [timeout, --kill-after=2m, 23h, graphmill, run, /etc/graphmill/nightly.yaml]
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: graphmill-token, key: auth_token}
              resources:
                limits: {cpu: 500m, memory: 512Mi}
