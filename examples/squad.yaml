# A fleet that keeps three servers ready beyond those in a match.
apiVersion: carrier.ocgi.dev/v1alpha1
kind: Squad
metadata:
  name: arena
spec:
  autoscale: {buffer: 3, maxReplicas: 20}
  template:
    spec:
      sdk: Agones
      ports:
        - {name: game, portPolicy: Dynamic, containerPort: 7654}
      template:
        spec:
          containers:
            - name: server
              image: localhost/flattop-game:1
              resources:
                requests: {cpu: 10m, memory: 8Mi}
