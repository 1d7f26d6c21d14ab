# Prometheus rule groups. docs/monitoring.md lists the alerts, and docs/troubleshooting.md what to do about them.
groups:
  - name: flattop-controller
    rules:
      - alert: FlattopHasNoLeader
        expr: absent(flattop_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Flattop replica leads.
          description: Matches go on, but no server is allocated or replaced. Read the controller's logs.
      - alert: FlattopAllocationsFail
        expr: |
          sum(rate(flattop_allocation_requests_total{outcome=~"unavailable|refused"}[5m]))
            / sum(rate(flattop_allocation_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The allocator fails requests.
          description: "{{ $value | humanizePercentage }} of requests meet overload, or a write that the API server refuses."
      - alert: FlattopAllocationsFindNoServer
        expr: |
          sum(rate(flattop_allocation_requests_total{outcome="no_server"}[5m]))
            / sum(rate(flattop_allocation_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Matchmakers are turned away.
          description: "{{ $value | humanizePercentage }} of requests match no server. Raise the buffer, or check their selectors."
      - alert: FlattopAllocationsAreSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(flattop_allocation_duration_seconds_bucket{may_wait="false"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Allocations are slow.
          description: The 99th percentile is {{ $value | humanizeDuration }}. Look at the API server's write latency.
      - alert: FlattopWritesFail
        expr: |
          sum by (kind) (rate(flattop_api_writes_total{outcome=~"invalid|forbidden|unavailable"}[5m]))
            / sum by (kind) (rate(flattop_api_writes_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The API server refuses Flattop's writes, or does not answer.
          description: "{{ $value | humanizePercentage }} of the writes of {{ $labels.kind }} fail. The logs have the cause."
      - alert: FlattopIsBehind
        expr: max by (queue) (min_over_time(flattop_queue_depth[5m])) > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The controller does not keep up.
          description: At least {{ $value }} objects have waited in the queue {{ $labels.queue }} all along.
      - alert: FlattopPortPoolIsUsedUp
        expr: min by (pool) (flattop_free_ports) == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Every port of a pool is held.
          description: Servers now share the numbers of the pool {{ $labels.pool }}, so they need different nodes.
      - alert: FlattopNodesAreLost
        expr: max by (verdict) (flattop_nodes{verdict=~"unreachable|dead"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Nodes do not answer.
          description: "{{ $value }} nodes are {{ $labels.verdict }}. 'flattop status nodes' names them."
  - name: flattop-squads
    rules:
      - alert: FlattopSquadIsUnavailable
        expr: max by (game_namespace, squad) (flattop_squad_condition{condition="Available", status="False"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A Squad has too few servers for new matches.
          description: "'flattop status squad/{{ $labels.squad }} -n {{ $labels.game_namespace }}' says why."
      - alert: FlattopServersDoNotStart
        expr: max by (game_namespace, squad) (flattop_squad_condition{condition="ReplicaFailure", status="True"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A Squad's servers cannot be made, or do not start.
          description: "'flattop status squad/{{ $labels.squad }} -n {{ $labels.game_namespace }}' says why."
      - alert: FlattopRolloutIsStuck
        expr: max by (game_namespace, squad) (flattop_squad_condition{condition="Progressing", status="False"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A rollout makes no progress.
          description: "'flattop rollout undo {{ $labels.squad }} -n {{ $labels.game_namespace }}' goes back."
      - alert: FlattopAutoscalingFails
        expr: max by (game_namespace, squad) (flattop_squad_condition{condition="Autoscaling", status="False"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An autoscaling rule fails.
          description: "'flattop status squad/{{ $labels.squad }} -n {{ $labels.game_namespace }}' says why."
      - alert: FlattopSessionsAreLost
        expr: sum by (game_namespace, squad) (increase(flattop_sessions_lost_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Servers have failed in the middle of a match.
          description: "'flattop status squad/{{ $labels.squad }} -n {{ $labels.game_namespace }}' shows the latest crashes."
