apiVersion: apps/v1
kind: Deployment
metadata:
  name: gradwire
spec:
  # The autoscaler sets the number of replicas. A rollout needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      terminationGracePeriodSeconds: 70  # more than --drain-seconds
      automountServiceAccountToken: false
      enableServiceLinks: false  # or services would set GRADWIRE_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gradwire}
      containers:
        - name: server
          image: gradwire:gpu
          env:
            - {name: GRADWIRE_TOKEN_FILE, value: /run/secrets/gradwire/tokens}
            - {name: GRADWIRE_MAX_CALL_BYTES, value: 8GiB}  # half of the budget, so that no one call takes it all
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "2", memory: 32Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          # The server compiles and checks its kernels before it listens.
          startupProbe: {grpc: {port: 50052}, periodSeconds: 5, failureThreshold: 60}
          readinessProbe: {grpc: {port: 50052}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50052}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 4}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /run/secrets/gradwire, readOnly: true}
            - {name: cache, mountPath: /opt/cache}
      volumes:
        - name: cache  # of machine code; it outlives the container, but not the pod
          emptyDir: {}
        - name: tokens
          secret: {secretName: gradwire-tokens, defaultMode: 288}  # 0440
