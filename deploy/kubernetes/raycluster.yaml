# A standing cluster, with no workers between runs. cronjob.yaml submits to it.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: graphmill
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
    secretName: graphmill-token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 120
    securityContext: &restricted {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        securityContext: &unprivileged
          runAsNonRoot: true
          runAsUser: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: graphmill:0.3.0
            securityContext: *restricted
            envFrom: &storage
              - secretRef: {name: graphmill-storage, optional: true}
            resources:
              limits: {cpu: "2", memory: 6Gi}
            volumeMounts:
              - {name: job, mountPath: /etc/graphmill}
        volumes:
          - name: job
            configMap: {name: graphmill-job}
  workerGroupSpecs:
    - groupName: workers
      replicas: 0
      minReplicas: 0
      maxReplicas: 10
      rayStartParams:
        object-store-memory: "268435456"
      template:
        spec:
          securityContext: *unprivileged
          containers:
            - name: worker
              image: graphmill:0.3.0
              securityContext: *restricted
              envFrom: *storage
              resources:
                limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
