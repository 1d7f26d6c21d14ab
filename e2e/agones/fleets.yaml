# Every field of an Agones Fleet, and a Fleet for each policy in autoscalers.yaml.
apiVersion: v1
kind: List
items:
  - apiVersion: agones.dev/v1
    kind: Fleet
    metadata: {name: rolling}
    spec:
      replicas: 2
      scheduling: Distributed
      strategy:
        type: RollingUpdate
        rollingUpdate: {maxSurge: 2, maxUnavailable: 10%}
      priorities:
        - {type: List, key: players, order: Descending}
      allocationOverflow:
        labels: {surplus: "true"}
      template: &template
        metadata:
          labels: {mode: duel}
        spec:
          ports: [{name: game, containerPort: 7654}]
          counters: {rooms: {capacity: 4}}
          lists: {players: {capacity: 16}}
          template:
            spec:
              containers: [{name: game, image: example/arena:1}]
  - &fleet
    apiVersion: agones.dev/v1
    kind: Fleet
    metadata: {name: recreated}
    spec: {replicas: 1, strategy: {type: Recreate}, template: *template}
  - {<<: *fleet, metadata: {name: by-buffer}}
  - {<<: *fleet, metadata: {name: by-counter}}
  - {<<: *fleet, metadata: {name: by-list}}
  - {<<: *fleet, metadata: {name: by-webhook}}
  - {<<: *fleet, metadata: {name: by-schedule}}
  - {<<: *fleet, metadata: {name: by-chain}}
  - {<<: *fleet, metadata: {name: by-wasm}}
  - apiVersion: agones.dev/v1
    kind: GameServerSet
    metadata: {name: set}
    spec: {replicas: 1, scheduling: Packed, template: *template}
