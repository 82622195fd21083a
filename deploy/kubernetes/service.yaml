apiVersion: v1
kind: Service
metadata:
  name: gradwire
spec:
  # Headless: its name resolves to every ready pod, and clients spread their calls over them.
  clusterIP: None
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
