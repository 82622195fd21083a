# Each pod is a worker and its server, which listens on loopback alone and so needs no token.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dask-worker
spec:
  replicas: 4
  selector:
    matchLabels: {app.kubernetes.io/name: dask-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dask-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # or services would set DASK_* and GRADWIRE_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: gradwire-dask
          command: [dask, worker, "tcp://dask-scheduler:8786", --nthreads=2, --no-dashboard]
          resources:
            requests: {cpu: "1", memory: 32Gi}
            limits: {memory: 32Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        - name: server
          image: gradwire:gpu
          env:
            - {name: GRADWIRE_LISTEN, value: "127.0.0.1:50051"}
            - {name: GRADWIRE_MAX_HELD_BYTES, value: 16GiB}
            - {name: GRADWIRE_MAX_QUEUED_BYTES, value: 12GiB}
          resources:
            requests: {cpu: "2", memory: 32Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          startupProbe: {grpc: {port: 50052}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {grpc: {port: 50052}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 4}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
