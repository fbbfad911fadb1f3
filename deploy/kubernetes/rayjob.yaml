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
