{{- with .Values.watchNamespaces }}
# Events about nodes go in the namespace `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flattop-node-events
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flattop-node-events
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flattop-node-events}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: {{ $.Release.Namespace | quote }}}
---
# Deleting a namespace deletes the binding in it first, and the controller's finalizers would then hold it for ever.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flattop-finalizers
rules:
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: {{ toJson . }}
    verbs: [get]
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameservers, gameserversets, squads]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flattop-finalizers
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flattop-finalizers}
subjects:
  - {kind: ServiceAccount, name: flattop, namespace: {{ $.Release.Namespace | quote }}}
---
# A server in another namespace would wait without a word. It is not refused, because its namespace may be listed next.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: flattop-unwatched
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }}}
    resourceRules:
      - apiGroups: [carrier.ocgi.dev]
        apiVersions: ["*"]
        resources: [gameservers, gameserversets, squads]
        operations: [CREATE]
  validations:
    - expression: "false"
      message: "Flattop does not watch this namespace: it is not one of the chart's watchNamespaces"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: flattop-unwatched
spec:
  policyName: flattop-unwatched
  validationActions: [Warn]
{{- end }}
