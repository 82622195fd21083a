apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gradwire
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gradwire}
  minReplicas: 2
  maxReplicas: 8
  # This needs only metrics-server. With a Prometheus adapter, gradwire_queue_seconds is the better signal.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 40}  # 0.8 of the core that handles all messages
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
