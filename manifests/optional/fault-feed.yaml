# Apply this with `kubectl apply -n NAMESPACE` for each of FLATTOP_FAULT_NAMESPACES.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flattop-fault-feed
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flattop-fault-feed
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flattop-fault-feed}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: flattop-system}
