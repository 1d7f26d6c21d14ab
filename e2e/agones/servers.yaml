# Every field of an Agones GameServer, with each port policy and protocol.
apiVersion: agones.dev/v1
kind: GameServer
metadata:
  name: everything
  labels: {region: eu}
spec:
  container: game
  scheduling: Distributed
  ports:
    - {name: game, containerPort: 7654}
    - {name: both, portPolicy: Dynamic, containerPort: 7655, protocol: TCPUDP, range: default}
    - {name: admin, portPolicy: Static, containerPort: 8000, hostPort: 8001, protocol: TCP}
    - {name: voice, portPolicy: Passthrough, range: voice, container: voice}
    - {name: proxy, containerPort: 9000, container: proxy}
    - {name: inside, portPolicy: None, containerPort: 9100}
  health: {disabled: false, periodSeconds: 10, failureThreshold: 2, initialDelaySeconds: 30}
  sdkServer: {logLevel: Debug, grpcPort: 9457, httpPort: 9458}
  counters:
    rooms: {count: 1, capacity: 4}
  lists:
    players: {capacity: 8, values: ["007", "no"]}
    spectators:
      capacity:
  eviction: {safe: OnUpgrade}
  players: {initialCapacity: 8}
  template:
    metadata:
      labels: {tier: game}
    spec:
      serviceAccountName: agones-sdk
      volumes:
        - name: maps
          configMap: {name: maps, defaultMode: 0440}
        - {name: scratch, emptyDir: {}}
      initContainers:
        - {name: proxy, image: example/proxy:1, restartPolicy: Always}
      containers:
        - name: game
          image: example/arena:1
          env:
            - {name: TICK_RATE, value: "60"}
          resources:
            requests: {cpu: 0.5, memory: 256Mi}
          volumeMounts:
            - {name: maps, mountPath: /maps}
        - {name: voice, image: example/voice:1}
---
apiVersion: agones.dev/v1
kind: GameServer
metadata: {generateName: lobby-}
spec:
  template:
    spec:
      containers: [{name: lobby, image: example/lobby:1}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: maps}
data:
  rotation: |
    harbour
      quarry
  enabled: "on"
  version: "1.10"
