# One run now, on the cluster of raycluster.yaml.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: graphmill-once
spec:
  entrypoint: graphmill run /etc/graphmill/nightly.yaml
  clusterSelector:
    ray.io/cluster: graphmill
  activeDeadlineSeconds: 82800
