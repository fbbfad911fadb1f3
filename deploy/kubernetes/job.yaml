# The job file, which the head mounts. The manifests here also expect two Secrets:
#   kubectl create secret generic graphmill-token --from-literal=auth_token=$(openssl rand -hex 32)
#   kubectl create secret generic graphmill-storage --from-env-file=storage.env   # AWS_... keys
apiVersion: v1
kind: ConfigMap
metadata:
  name: graphmill-job
data:
  nightly.yaml: |
    name: nightly
    sources: s3://my-bucket/models
    output: s3://my-bucket/optimized
    report: s3://my-bucket/report.html
    fail_on: new
    metrics:
      pushgateway: http://pushgateway.monitoring:9091
