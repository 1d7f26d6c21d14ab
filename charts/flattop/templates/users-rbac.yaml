# Whoever may view or edit a namespace's Deployments may do the same with its game servers.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flattop-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameservers, gameserversets, gameserversets/scale, squads, squads/scale, webhookconfigurations]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flattop-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameservers, gameserversets, gameserversets/scale, squads, squads/scale, webhookconfigurations]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameserverallocations]
    verbs: [create]
