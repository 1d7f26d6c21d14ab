# Each type of policy, for the Fleets in fleets.yaml.
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata: {name: buffer}
spec:
  fleetName: by-buffer
  policy:
    type: Buffer
    buffer: {bufferSize: 25%, minReplicas: 2, maxReplicas: 50}
  sync:
    type: FixedInterval
    fixedInterval: {seconds: 10}
---
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata: {name: counter}
spec:
  fleetName: by-counter
  policy:
    type: Counter
    counter: {key: rooms, bufferSize: 8, minCapacity: 8, maxCapacity: 400}
---
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata: {name: list}
spec:
  fleetName: by-list
  policy:
    type: List
    list: {key: players, bufferSize: 30%, minCapacity: 16, maxCapacity: 1600}
---
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata: {name: webhook}
spec:
  fleetName: by-webhook
  policy:
    type: Webhook
    webhook:
      service: {name: forecast, namespace: ops, path: scale, port: 8443}
      caBundle: UEVN
---
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata: {name: schedule}
spec:
  fleetName: by-schedule
  policy:
    type: Schedule
    schedule:
      between: {start: "2090-03-01T00:00:00+01:00", end: "2090-04-01T00:00:00+02:00"}
      activePeriod: {timezone: Europe/Paris, startCron: 0 19 * * 5, duration: 2h45m}
      policy:
        type: Buffer
        buffer: {bufferSize: 20, minReplicas: 20, maxReplicas: 200}
---
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata: {name: chain}
spec:
  fleetName: by-chain
  policy:
    type: Chain
    chain:
      - id: evening
        type: Schedule
        schedule:
          activePeriod: {startCron: "@daily", duration: 4h}
          policy:
            type: Counter
            counter: {key: rooms, bufferSize: 40, maxCapacity: 800}
      - id: forecast
        type: Webhook
        webhook: {url: "http://forecast.ops.svc/scale"}
      - id: usual
        type: Buffer
        buffer: {bufferSize: 2, maxReplicas: 20}
---
apiVersion: autoscaling.agones.dev/v1
kind: FleetAutoscaler
metadata: {name: wasm}
spec:
  fleetName: by-wasm
  policy:
    type: Wasm
    wasm:
      from:
        url: {url: "http://plugins.ops.svc/scale.wasm"}
      config: {spare: "2"}
