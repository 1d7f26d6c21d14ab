# One server on its own. Flattop picks a host port, and `kubectl get gs` shows what to dial.
apiVersion: carrier.ocgi.dev/v1alpha1
kind: GameServer
metadata:
  name: lobby
spec:
  ports:
    - {name: game, portPolicy: Dynamic, containerPort: 7654, protocol: TCPUDP}
  template:
    spec:
      containers:
        - name: server
          image: localhost/flattop-game:1
