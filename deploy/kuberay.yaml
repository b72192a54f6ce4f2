# Rayflow on Kubernetes 1.29 or newer, for KubeRay 1.7. See docs/clusters.md.
# It needs the image from deploy/Dockerfile, with your DAGs in /home/rayflow/dags, and these secrets:
#
#   kubectl create secret generic ray-token --from-literal=auth_token=$(openssl rand -hex 32)
#   kubectl create secret generic rayflow --from-env-file=rayflow.env          # for the head alone
#   kubectl create secret generic rayflow-storage --from-env-file=storage.env  # unless pods have an identity
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rayflow
spec:
  # That of the image.
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: ray-token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    # With no CPUs to offer, it is given no tasks.
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      metadata:
        labels: {app: rayflow}
      spec:
        # The scheduler finds its raylet among the pod's processes, and the raylet's sockets in the shared folder.
        shareProcessNamespace: true
        volumes:
          - {name: ray, emptyDir: {}}
        containers:
          - name: ray
            image: &image rayflow:latest
            envFrom:
              - &storage-keys {secretRef: {name: rayflow-storage, optional: true}}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts: &ray-folder
              - {name: ray, mountPath: /tmp/ray}
        initContainers:
          # A sidecar, since KubeRay's pods restart no ordinary container.
          - name: rayflow
            restartPolicy: Always
            image: *image
            command: [bash, -c]
            args: ["until ray health-check --address=127.0.0.1:6379; do sleep 1; done; exec rayflow standalone"]
            env:
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ray-token, key: auth_token}}}
              - {name: RAYFLOW__RAY__ADDRESS, value: "127.0.0.1:6379"}
              - {name: RAYFLOW__API__HOST, value: 0.0.0.0}
              # Ray's metrics have 8080, and Ray Serve has 8000.
              - {name: RAYFLOW__API__PORT, value: "8090"}
              - {name: RAYFLOW__CORE__EXECUTION_API_SERVER_URL, value: "http://rayflow:8090/execution"}
              # Keep that of your cloud, or none.
              - {name: RAYFLOW__SPOT__NOTICES, value: "aws,gcp,azure"}
            envFrom:
              - secretRef: {name: rayflow}
              - *storage-keys
            ports:
              - {name: api, containerPort: 8090}
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts: *ray-folder
  workerGroupSpecs:
    - groupName: cpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 12
      # Tasks that name this image run here, beside those that name none.
      labels: &default-image {rayflow/image: rayflow-latest, rayflow/default-image: "true"}
      rayStartParams: {}
      template:
        spec:
          <<: &worker-pod
            # So that the pod's first process reaps what tasks leave behind.
            shareProcessNamespace: true
            terminationGracePeriodSeconds: 120
          containers:
            - <<: &worker
                name: ray
                env:
                  # For this long after it is told to end, a pod's tasks see checkpoint.is_draining.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                envFrom: [*storage-keys]
              image: *image
              resources:
                limits: {cpu: "8", memory: 32Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      labels: *default-image
      rayStartParams: {}
      template:
        spec:
          <<: *worker-pod
          tolerations: &on-gpu-nodes
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - <<: *worker
              image: *image
              resources: &one-gpu
                limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
    # An example of a group for the tasks that name another image. Its label is that name, with "-" for "/" and ":".
    - groupName: trainer
      replicas: 0
      minReplicas: 0
      maxReplicas: 0  # Raise this once the image is yours.
      labels: {rayflow/image: trainer-1.2}
      rayStartParams: {}
      template:
        spec:
          <<: *worker-pod
          tolerations: *on-gpu-nodes
          containers:
            - <<: *worker
              image: trainer:1.2
              resources: *one-gpu
---
apiVersion: v1
kind: Service
metadata:
  name: rayflow
spec:
  selector: {app: rayflow}
  ports:
    - {name: api, port: 8090}
