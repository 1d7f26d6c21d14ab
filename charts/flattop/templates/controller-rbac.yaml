apiVersion: v1
kind: ServiceAccount
metadata:
  name: flattop
  namespace: {{ .Release.Namespace | quote }}
---
# What the controller does where game servers run: everywhere, or in each watched namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flattop
rules:
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameservers, gameserversets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [carrier.ocgi.dev]
    resources: [squads]
    verbs: [list, watch, patch]
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameservers/status, gameserversets/status, squads/status]
    verbs: [patch]
  # Owner references that block deletion need this where OwnerReferencesPermissionEnforcement is on.
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameservers/finalizers, gameserversets/finalizers, squads/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, delete]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # A namespace's first game pod gets the account and the binding that its sidecar needs.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [get, create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [carrier-sdk]
    verbs: [bind]
{{- range .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flattop-games
  namespace: {{ quote . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flattop}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: {{ $.Release.Namespace | quote }}}
{{- else }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flattop
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flattop}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
---
# What belongs to no namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flattop-cluster
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # The allocator checks its callers' tokens.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flattop-cluster
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flattop-cluster}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flattop
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [flattop]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [flattop-allocator-tls, flattop-allocator-client-ca]
    verbs: [list, watch]
  # The controller reads its own image, to give it to sidecars.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  # RBAC cannot limit a creation to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flattop
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flattop}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: {{ .Release.Namespace | quote }}}
