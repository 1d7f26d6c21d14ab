# A fleet and its autoscaler, written for Agones. To run them on Flattop:
#   flattop convert examples/agones | kubectl apply -f -
apiVersion: agones.dev/v1
kind: Fleet
metadata:
  name: arena
spec:
  replicas: 1
  scheduling: Packed
  template:
    spec:
      container: game
      ports:
        - {name: game, containerPort: 7654, protocol: TCPUDP}
        - {name: voice, containerPort: 7655, container: voice}
      lists:
        players: {capacity: 16}
      template:
        spec:
          containers:
            - name: game
              image: localhost/flattop-game:1
            - name: voice
              image: localhost/flattop-game:1
              args: [--manual, --ports=7655]
---
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata:
  name: arena
spec:
  fleetName: arena
  policy:
    type: Buffer
    buffer: {bufferSize: 1, minReplicas: 1, maxReplicas: 10}
