# Prometheus rules for a server that is scraped as the job `kvferry`. The chart puts in its own job's name.
# Every ingress reports the totals of the whole cluster, so the rules take their maximum.
groups:
  - name: kvferry
    rules:
      - alert: KvferryDown
        expr: absent(up{job="kvferry"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No ingress of {{ $labels.job }} answers.
          description: Look at the front end's pods and at `serve status`.
      - alert: KvferryNoReplica
        expr: >-
          sum by (job) (kvferry_replicas{job="kvferry", state="serving"}) == 0
          and sum by (job) (kvferry_queue_depth{job="kvferry"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests wait, and no engine replica of {{ $labels.job }} serves.
          description: A replica can't start, or no node has its devices. `serve status` gives the reason.
      - alert: KvferryRequestsFail
        expr: >-
          max by (job) (rate(kvferry_requests_total{job="kvferry", outcome="failed"}[5m]))
          / sum by (job) (max by (job, outcome) (rate(kvferry_requests_total{job="kvferry"}[5m]))) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail."
          description: The request log gives each one's status and replicas.
      - alert: KvferryOverloaded
        expr: >-
          max by (job) (rate(kvferry_requests_total{job="kvferry", outcome="overloaded"}[5m]))
          / sum by (job) (max by (job, outcome) (rate(kvferry_requests_total{job="kvferry"}[5m]))) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} get a 429."
          description: Raise max_replicas, or add an overflow pool.
      - alert: KvferryLongQueue
        expr: >-
          histogram_quantile(0.95,
          max by (job, le) (rate(kvferry_request_queue_time_seconds_bucket{job="kvferry"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty to {{ $labels.job }} waits over {{ $value | humanizeDuration }} in the queue.
          description: Raise max_replicas, or lower target_queue_depth so that the pool grows sooner.
      - alert: KvferryReplicasLost
        expr: max by (job, pool) (increase(kvferry_replicas_lost_total{job="kvferry"}[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} of {{ $labels.job }} has lost three or more replicas in 30 minutes.
          description: The ingress logs the cause of each loss.
      - alert: KvferryCacheTooSmall
        expr: max by (job) (rate(kvferry_preemptions_total{job="kvferry"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sequences of {{ $labels.job }} keep being preempted for lack of KV blocks.
          description: Raise kv_cache_size or gpu_memory_utilization, or lower max_num_seqs.
