# The controller binds this to the service account of each game pod that has a sidecar.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: carrier-sdk
rules:
  # No request has the verb `sidecar`. It tells the policy below who holds this role.
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameservers]
    verbs: [get, list, watch, patch, sidecar]
  - apiGroups: [carrier.ocgi.dev]
    resources: [gameservers/status]
    verbs: [patch]
  - apiGroups: [carrier.ocgi.dev]
    resources: [webhookconfigurations]
    verbs: [get]
---
# RBAC cannot say "its own server", so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: flattop-sidecar
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [carrier.ocgi.dev]
        apiVersions: ["*"]
        resources: [gameservers, gameservers/status]
        operations: [UPDATE]
  matchConditions:
    # An account that has been given `update` as well is trusted by its own right.
    - name: holds-only-the-sidecar-role
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:' + request.namespace + ':') &&
        (request.userInfo.username.endsWith(':carrier-sdk') ||
         authorizer.group('carrier.ocgi.dev').resource('gameservers').namespace(request.namespace).check('sidecar').allowed() &&
         !authorizer.group('carrier.ocgi.dev').resource('gameservers').namespace(request.namespace).check('update').allowed())
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    # The API server has already dropped the part that a request cannot change, so comparing it would be wasted.
    - {name: isStatus, expression: "request.?subResource.orValue('') == 'status'"}
    - {name: pairs, expression: "[[variables.new, variables.old], [variables.old, variables.new]]"}
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([]) == [request.name]
      message: a sidecar may write only the GameServer of its own pod
      reason: Forbidden
    - expression: >-
        variables.isStatus ||
        size(variables.new.spec.filter(key, !(key in ['session', 'current']))) ==
          size(variables.old.spec.filter(key, !(key in ['session', 'current']))) &&
        variables.new.spec.all(key, key in ['session', 'current'] ||
          key in variables.old.spec && variables.new.spec[key] == variables.old.spec[key])
      message: in the spec, a sidecar may write only session and current
      reason: Forbidden
    - expression: >-
        variables.isStatus ||
        ['ownerReferences', 'finalizers'].all(field,
          variables.new.metadata[?field].orValue([]) == variables.old.metadata[?field].orValue([])) &&
        variables.pairs.all(pair, ['labels', 'annotations'].all(field,
          !(field in dyn(pair[0].metadata)) || dyn(pair[0].metadata[field]).all(key,
            pair[1].metadata[?field][?key] == optional.of(pair[0].metadata[field][key]) ||
            string(key).matches('^(agones[.]dev|carrier[.]ocgi[.]dev)/sdk-') ||
            field == 'annotations' && string(key) in ['agones.dev/last-allocated', 'carrier.ocgi.dev/gs-deletion-cost'])))
      message: in the metadata, a sidecar may write only its SDK's labels and annotations
      reason: Forbidden
    - expression: >-
        !variables.isStatus ||
        variables.pairs.all(pair, pair[0].status.all(key, key == 'conditions' ||
          key in pair[1].status && pair[0].status[key] == pair[1].status[key])) &&
        variables.new.status.?conditions.orValue([]).filter(c, c.type in ['PodReady', 'PodDeleted', 'Reachable', 'UpToDate']) ==
        variables.old.status.?conditions.orValue([]).filter(c, c.type in ['PodReady', 'PodDeleted', 'Reachable', 'UpToDate'])
      message: in the status, a sidecar may write only its game's conditions
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: flattop-sidecar
spec:
  policyName: flattop-sidecar
  validationActions: [Deny]
