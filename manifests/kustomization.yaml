apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - controller.yaml
  - controller-rbac.yaml
  - allocator.yaml
  - sidecar-rbac.yaml
  - users-rbac.yaml
labels:
  - pairs: {app.kubernetes.io/part-of: flattop}
