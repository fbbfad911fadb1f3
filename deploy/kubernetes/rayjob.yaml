# One run now, on the cluster of raycluster.yaml.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: graphmill-once
spec:
  # On an existing cluster, activeDeadlineSeconds would end the submitter and leave the run going.
  entrypoint: timeout --kill-after=2m 23h graphmill run /etc/graphmill/nightly.yaml
  clusterSelector:
    ray.io/cluster: graphmill
  # KubeRay's own submitter would be refused in a namespace with the `restricted` policy.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: submit
          image: graphmill:0.3.0
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            limits: {cpu: 500m, memory: 512Mi}
