# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a target that is down
    interval: 1m
    input_series:
      - {series: 'up{job="streamsgd-serve", instance="a"}', values: 0x60}
      - {series: 'up{job="other", instance="b"}', values: 0x60}
    alert_rule_test:
      - alertname: StreamsgdDown
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, job: streamsgd-serve, instance: a}
            exp_annotations:
              summary: a does not answer.

  - name: a long outage, and not a short one
    interval: 1m
    input_series:
      - {series: 'streamsgd_kafka_reachable{instance="a"}', values: 0x60}
      - {series: 'streamsgd_kafka_reachable{instance="b"}', values: 1x57 0 0 0}
    alert_rule_test:
      - alertname: StreamsgdKafkaUnreachable
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a cannot reach Kafka. Its log has the cause.

  - name: a server with no model
    interval: 1m
    input_series:
      - {series: 'streamsgd_model_loaded{instance="a"}', values: 0x60}
      - {series: 'streamsgd_model_loaded{instance="b"}', values: 0x5 1x55}
    alert_rule_test:
      - alertname: StreamsgdNoModel
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a has no model, and refuses every prediction.

  - name: an old model from Kafka, and not one from a file
    interval: 1m
    input_series:
      - {series: 'streamsgd_model_age_seconds{instance="a"}', values: 0+60x60}
      - {series: 'streamsgd_kafka_reachable{instance="a"}', values: 1x60}
      - {series: 'streamsgd_model_age_seconds{instance="file"}', values: 0+60x60}
    alert_rule_test:
      - alertname: StreamsgdModelStale
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: No learner has written the model for ten minutes.

  - name: a lag that grows, and not one that shrinks
    interval: 1m
    input_series:
      - {series: 'streamsgd_lag_offsets{partition="0"}', values: 0+10000x60}
      - {series: 'streamsgd_lag_offsets{partition="1"}', values: 900000-1000x60}
    alert_rule_test:
      - alertname: StreamsgdFallingBehind
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, partition: "0"}
            exp_annotations:
              summary: The lag of partition 0 is large and not shrinking.

  - name: labels that have stopped, once for each job, and not a short lull
    interval: 1m
    input_series:
      - {series: 'streamsgd_labels_silent{job="a", partition="0"}', values: 1x60}
      - {series: 'streamsgd_labels_silent{job="a", partition="1"}', values: 0x60}
      - {series: 'streamsgd_labels_silent{job="b", partition="0"}', values: 0x57 1 1 1}
      - {series: 'streamsgd_model_labels_silent{job="c"}', values: 1x60}
    alert_rule_test:
      - alertname: StreamsgdLabelsStopped
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, job: a}
            exp_annotations: &stopped
              summary: No label comes, though rows go on. Learning waits until labels come again.
          - exp_labels: {severity: critical, job: c}
            exp_annotations: *stopped

  - name: many labels unmatched, and not a few
    interval: 1m
    input_series:
      - {series: 'streamsgd_model_recent_share_unmatched{job="a"}', values: 0.2x60}
      - {series: 'streamsgd_model_recent_share_unmatched{job="b"}', values: 0.01x60}
    alert_rule_test:
      - alertname: StreamsgdLabelsUnmatched
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations:
              summary: Over 10% of the recent labels were taken by no row. The dashboard has the likely cause.

  - name: many rejections, and not a few
    interval: 1m
    input_series:
      - {series: 'streamsgd_rows_rejected_total{job="a"}', values: 0+10x60}
      - {series: 'streamsgd_rows_learned_total{job="a"}', values: 0+100x60}
      - {series: 'streamsgd_rows_rejected_total{job="b"}', values: 0+1x60}
      - {series: 'streamsgd_rows_learned_total{job="b"}', values: 0+100x60}
    alert_rule_test:
      - alertname: StreamsgdRejectingMessages
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations:
              summary: Over 5 messages are rejected for every 100 learned. The dashboard has the reasons.

  - name: divergence, and no other verdict
    interval: 1m
    input_series:
      - {series: 'streamsgd_model_verdict{verdict="diverged"}', values: 1x60}
      - {series: 'streamsgd_model_verdict{verdict="converged"}', values: 1x60}
    alert_rule_test:
      - alertname: StreamsgdDiverged
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: critical, verdict: diverged}
            exp_annotations:
              summary: The model has diverged. Lower alpha or leave it out, and roll back.

  - name: a high error, and not a high accuracy
    interval: 1m
    input_series:
      - {series: 'streamsgd_model_recent_score{score="log_loss"}', values: 2x60}
      - {series: 'streamsgd_model_recent_baseline_score{score="log_loss"}', values: 1x60}
      - {series: 'streamsgd_model_recent_score{score="accuracy"}', values: 0.9x60}
      - {series: 'streamsgd_model_recent_baseline_score{score="accuracy"}', values: 0.5x60}
    alert_rule_test:
      - alertname: StreamsgdWorseThanBaseline
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, score: log_loss}
            exp_annotations:
              summary: The model has lately predicted worse than the baseline.

  - name: many refusals, and not a few
    interval: 1m
    input_series:
      - {series: 'streamsgd_predict_requests_total{job="a", status="422"}', values: 0+10x60}
      - {series: 'streamsgd_predict_requests_total{job="a", status="200"}', values: 0+100x60}
      - {series: 'streamsgd_predict_requests_total{job="b", status="422"}', values: 0+1x60}
      - {series: 'streamsgd_predict_requests_total{job="b", status="200"}', values: 0+100x60}
    alert_rule_test:
      - alertname: StreamsgdRefusingRequests
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations:
              summary: Over 5% of the requests for a prediction are refused.
