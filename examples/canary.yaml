# A fleet in Carrier's style. A server stays until its game sets the condition `empty`, and a new template
# reaches a tenth of the servers until the threshold is raised.
apiVersion: carrier.ocgi.dev/v1alpha1
kind: Squad
metadata:
  name: world
spec:
  replicas: 4
  strategy:
    type: CanaryUpdate
    canaryUpdate: {type: createFirst, threshold: 10%}
  template:
    spec:
      deletableGates: [empty]
      ports:
        - {name: game, portPolicy: Dynamic, containerPort: 7654}
      template:
        spec:
          containers:
            - name: server
              image: localhost/flattop-game:1
