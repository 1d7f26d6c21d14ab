{{- range .Values.faultNamespaces }}
---
# Each of FLATTOP_FAULT_NAMESPACES needs this role and its binding.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flattop-fault-feed
  namespace: {{ quote . }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  # A malformed report gets a warning.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flattop-fault-feed
  namespace: {{ quote . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flattop-fault-feed}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
