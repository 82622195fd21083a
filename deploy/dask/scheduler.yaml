# Whoever reaches Dask's scheduler can run code on its workers, so keep it to a namespace that you trust.
apiVersion: v1
kind: Service
metadata:
  name: dask-scheduler
spec:
  selector: {app.kubernetes.io/name: dask-scheduler}
  ports: [{name: dask, port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dask-scheduler
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: dask-scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dask-scheduler}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # or services would set DASK_* and GRADWIRE_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: gradwire-dask
          command: [dask, scheduler, --no-dashboard]
          env:
            - {name: DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING, value: "False"}  # so that blocks stay where they are
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
