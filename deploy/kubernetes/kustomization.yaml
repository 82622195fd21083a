# It needs the secret gradwire-tokens, and an image that the cluster can pull: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

labels:
  - pairs: {app.kubernetes.io/name: gradwire}
    includeSelectors: true

resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - autoscaler.yaml
