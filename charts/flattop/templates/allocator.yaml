apiVersion: v1
kind: Service
metadata:
  name: flattop-allocator
  namespace: {{ .Release.Namespace | quote }}
  {{- with .Values.allocator.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.allocator.service.type }}
  {{- with .Values.allocator.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {app.kubernetes.io/name: flattop}
  ports:
    - {name: https, port: 443, targetPort: allocator}
---
# Bind this to a matchmaker's service account, in each namespace where it may allocate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flattop-allocator
rules:
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameserverallocations]
    verbs: [create]
---
# `flattop allocate` calls as this account. It runs no pod.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flattop-cli
  namespace: {{ .Release.Namespace | quote }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flattop-cli
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flattop-allocator}
subjects:
  - {kind: ServiceAccount, name: flattop-cli, namespace: {{ .Release.Namespace | quote }}}
