# Give each model's learners a job of their own, and likewise its servers, named streamsgd-*.
groups:
  - name: streamsgd
    rules:
      - alert: StreamsgdDown
        expr: up{job=~"streamsgd.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: StreamsgdKafkaUnreachable
        expr: streamsgd_kafka_reachable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Kafka. Its log has the cause."

      - alert: StreamsgdNoModel
        expr: streamsgd_model_loaded == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no model, and refuses every prediction."

      # An idle learner still writes its checkpoint every minute. A file has no kafka_reachable.
      - alert: StreamsgdModelStale
        expr: streamsgd_model_age_seconds > 600 and streamsgd_kafka_reachable == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No learner has written the model for ten minutes.

      # Rows that wait for their labels are no lag.
      - alert: StreamsgdFallingBehind
        expr: streamsgd_lag_offsets > 100000 and deriv(streamsgd_lag_offsets[10m]) >= 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The lag of partition {{ $labels.partition }} is large and not shrinking."

      - alert: StreamsgdLabelsStopped
        expr: max by (job) (streamsgd_labels_silent or streamsgd_model_labels_silent) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No label comes, though rows go on. Learning waits until labels come again.

      - alert: StreamsgdLabelsUnmatched
        expr: max by (job) (streamsgd_model_recent_share_unmatched) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of the recent labels were taken by no row. The dashboard has the likely cause.

      - alert: StreamsgdRejectingMessages
        expr: |
          sum by (job) (rate(streamsgd_rows_rejected_total[10m]))
            > 0.05 * sum by (job) (rate(streamsgd_rows_learned_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5 messages are rejected for every 100 learned. The dashboard has the reasons.

      - alert: StreamsgdDiverged
        expr: streamsgd_model_verdict{verdict="diverged"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The model has diverged. Lower alpha or leave it out, and roll back.

      - alert: StreamsgdWorseThanBaseline
        expr: |
          streamsgd_model_recent_score{score=~"log_loss|deviance|pinball_loss"}
            > 1.1 * streamsgd_model_recent_baseline_score
          or streamsgd_model_recent_score{score="rmse"} > 1.1 * streamsgd_model_recent_baseline_score
            unless ignoring (score) streamsgd_model_recent_score{score="pinball_loss"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The model has lately predicted worse than the baseline.

      - alert: StreamsgdRefusingRequests
        expr: |
          sum by (job) (rate(streamsgd_predict_requests_total{status!="200"}[10m]))
            > 0.05 * sum by (job) (rate(streamsgd_predict_requests_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests for a prediction are refused.
