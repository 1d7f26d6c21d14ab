{{- if .Values.runtimeEndpoints }}
# For FLATTOP_RUNTIME_ENDPOINTS=true. Weigh it first: `get` on nodes/proxy also allows commands in any container,
# outside admission control and the audit log.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flattop-runtime-endpoints
rules:
  - apiGroups: [""]
    resources: [nodes/proxy]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flattop-runtime-endpoints
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flattop-runtime-endpoints}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
