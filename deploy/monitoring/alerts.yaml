# The latency thresholds are the defaults of --ttft-target and --tpot-target. Keep them equal to those flags.
groups:
  - name: kvbaton
    rules:
      - alert: KvbatonCannotServe
        expr: max(kvbaton_groups{role="decode"}) == 0 or absent(kvbaton_groups{role="decode"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router has a decode group. See `kvbaton status` and the groups' logs.
      - alert: KvbatonRequestsFail
        expr: sum(rate(kvbaton_requests_total{outcome="failed"}[5m])) > 0.01 * sum(rate(kvbaton_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail. The routers' logs name each one.
      - alert: KvbatonQueueIsFull
        expr: sum(rate(kvbaton_queue_refusals_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused for want of room. Add groups.
      - alert: KvbatonFirstTokensAreLate
        expr: histogram_quantile(0.9, sum by (le) (rate(kvbaton_time_to_first_token_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of first tokens take more than 2 s. Add prefill groups, or decode groups if KV is full.
      - alert: KvbatonStreamsAreSlow
        expr: histogram_quantile(0.9, sum by (le) (rate(kvbaton_time_per_token_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of streams take more than 50 ms a token. Add decode groups.
      - alert: KvbatonPoolIsTooSmall
        expr: max by (role) (kvbaton_wanted_groups) > (max by (role) (kvbaton_groups) > 0) # "> 0" exempts --prefill 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The load calls for more {{ $labels.role }} groups, and none have come. Check the autoscaler's bounds.
      - alert: KvbatonStreamsArePreempted
        expr: sum(rate(kvbaton_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Streams lose their KV and compute it again. Add decode groups, or raise --kv-memory-fraction.
      - alert: KvbatonTransfersFail
        expr: sum(rate(kvbaton_kv_transfers_failed_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decode groups recompute KV that did not arrive. Check the network between the pools.
      - alert: KvbatonRedisIsAway
        expr: min(kvbaton_redis_reachable) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router cannot reach Redis. It serves on, but journals nothing and finds no new groups.
      - alert: KvbatonRedisRefusesWrites
        expr: count(kvbaton_redis_writable < kvbaton_redis_reachable) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is full or read-only, so requests are not journalled. The routers' logs have its reason.
