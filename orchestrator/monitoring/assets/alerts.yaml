# These are Prometheus's alert rules for kimi-launch, which docs/monitoring.md explains.
# The label `instance` is a deployment's scraped address. Where a metric's name is not only ours,
# `and on (instance) kimi:healthy` leaves other servers out.
groups:
  - name: kimi-launch
    rules:
      - alert: KimiUnreachable
        expr: up{job="kimi-launch"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. The job may have ended or moved, or the scraper's key may be wrong."
      - alert: KimiUnhealthy
        expr: kimi:healthy == 0 unless on (instance) kimi:instance_state{state="starting"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not serving. Its /health gives the reason."
      - alert: KimiInstanceFailed
        expr: kimi:instance_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has given up on instance {{ $labels.instance_index }}. Its /status gives the reason."
      - alert: KimiServerErrors
        expr: >-
          sum by (instance) (rate(http_requests_total{status="5xx"}[5m]))
          / sum by (instance) (rate(http_requests_total[5m])) > 0.05
          and on (instance) kimi:healthy
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests. See requests.jsonl and controller.log."
      - alert: KimiSequencesFail
        expr: >-
          sum by (instance) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum by (instance) (rate(vllm:request_success_total[5m])) > 0.05
          and on (instance) kimi:healthy
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} ends {{ $value | humanizePercentage }} of its sequences in an error. See requests.jsonl."
      - alert: KimiInstanceRestarts
        expr: increase(kimi:instance_restarts_total[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting instance {{ $labels.instance_index }}. See controller.log."
      - alert: KimiQueueFull
        expr: >-
          sum by (instance) (rate(http_requests_total{code="429"}[5m])) > 0
          and on (instance) kimi:healthy
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests, since its queue is full. Add instances, or send less."
      - alert: KimiLongQueue
        expr: >-
          histogram_quantile(0.9, sum by (instance, le) (rate(vllm:request_queue_time_seconds_bucket[5m]))) > 20
          and on (instance) kimi:healthy
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps one sequence in ten waiting for {{ $value | humanizeDuration }}. Add instances, or send less."
      - alert: KimiKernelFallback
        expr: kimi:kernel_fallbacks > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs a slower kernel. Its /status gives the reason and the cost."
      - alert: KimiNonFiniteLogits
        expr: increase(kimi:non_finite_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} computed logits that were not finite. Run kimi-launch doctor on its nodes."
      - alert: KimiHandoversFail
        expr: rate(kimi:failed_handovers_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} prefills prompts twice, since handovers fail. Check the links between its sides."
      - alert: KimiRequestLogDrops
        expr: increase(kimi:unlogged_requests_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its request log. Check the disk of the run folder."
