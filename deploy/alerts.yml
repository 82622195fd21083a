groups:
  - name: gradwire
    rules:
      - alert: GradwireNoReplica
        expr: absent(gradwire_serving == 1)
        for: 2m
        labels: {severity: page}
        annotations: {summary: No replica is serving. Calls fail once their timeouts run out.}

      # A stopped container leaves DNS, so its `up` series ends and never turns to 0.
      - alert: GradwireReplicaLost
        expr: (count(gradwire_serving) or vector(0)) < count(gradwire_serving offset 20m)
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: Fewer replicas answer than did 20 minutes ago.}

      - alert: GradwireInternalErrors
        expr: >-
          increase(gradwire_calls_total{status="internal"}[10m]) > 0
          or increase(gradwire_refused_rpcs_total{cause="internal"}[10m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} has failed a call. Its log has the cause."}

      - alert: GradwireOverloaded
        expr: rate(gradwire_refused_rpcs_total{cause="overloaded"}[5m]) > 0
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} keeps refusing calls. Add replicas."}

      - alert: GradwireShortOfMemory
        expr: min_over_time(gradwire_waiting_rpcs[10m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "Calls have been waiting for memory on {{ $labels.instance }}. Raise its limit, or add replicas."}

      - alert: GradwireSlowQueue
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(gradwire_queue_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Calls wait over 10 s on {{ $labels.instance }}."}

      - alert: GradwireDeviceMemory
        expr: gradwire_device_memory_bytes / gradwire_device_memory_limit_bytes > 0.95
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The device of {{ $labels.instance }} is nearly full."}

      - alert: GradwireBadTokens
        expr: rate(gradwire_refused_rpcs_total{cause="unauthenticated"}[5m]) > 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Someone keeps calling {{ $labels.instance }} without a valid token."}
