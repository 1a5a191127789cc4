# Prometheus alert rules for the metrics of `python -m pipeline.status --metrics-port`.
groups:
  - name: eagle3-pipeline
    rules:
      - alert: Eagle3Stalled
        expr: sum without (state) (eagle3_job_state{state=~"stalled|stopped"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Work is pending, and the run is dead, frozen or gets no tokens.
          description: "`python -m pipeline.status --check` says which of these it is."

      - alert: Eagle3Paused
        expr: eagle3_job_state{state="paused"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The run has no fit server.
          description: "`python -m pipeline.status --check` says what is wrong with the servers."

      - alert: Eagle3RejectRate
        expr: |
          (sum without (state) (delta(eagle3_conversations{state="rejected"}[1h])) >= 10)
          / sum without (state) (delta(eagle3_conversations{state=~"done|rejected"}[1h]))
          > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the last hour's prompts of {{ $labels.dataset }} were rejected."
          description: "`python -m pipeline.show --rejected --random 5` shows some, with their reasons."

      - alert: Eagle3NoMetrics
        expr: absent(eagle3_job_state)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "`status --metrics-port` is down or cannot read OUT, so the other alerts cannot fire."
