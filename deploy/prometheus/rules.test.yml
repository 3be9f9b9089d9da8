# Tests of rules.yml. Run them with: promtool test rules deploy/prometheus/rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: replicas are summed, and the band allows for both samples
    interval: 1m
    input_series:
      # 3,000 rows in 15 minutes against 1,500 held out: the band around 25% is 20.6% to 29.6%.
      - {series: 'guard_predictions_total{model="m", instance="a"}', values: 0+100x20}
      - {series: 'guard_predictions_total{model="m", instance="b"}', values: 0+100x20}
      - {series: 'guard_brittle_predictions_total{model="m", instance="a"}', values: 0+40x20}
      - {series: 'guard_brittle_predictions_total{model="m", instance="b"}', values: 0+18x20}
      - {series: 'guard_expected_brittle_ratio{model="m", instance="a"}', values: 0.25x20}
      - {series: 'guard_expected_brittle_ratio{model="m", instance="b"}', values: 0.25x20}
      - {series: 'guard_calibration_rows{model="m", instance="a"}', values: 1500x20}
      - {series: 'guard_calibration_rows{model="m", instance="b"}', values: 1500x20}
    promql_expr_test:
      - expr: round(1000 * model:guard_brittle:ratio_lower{window="15m"})
        eval_time: 20m
        exp_samples: [{labels: '{model="m", window="15m"}', value: 206}]
      - expr: round(1000 * model:guard_brittle:ratio_upper{window="15m"})
        eval_time: 20m
        exp_samples: [{labels: '{model="m", window="15m"}', value: 296}]
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: heavy traffic does not shrink the calibration's own error away
    interval: 1m
    input_series:
      - {series: 'guard_predictions_total{model="near"}', values: 0+1000000x20}
      - {series: 'guard_brittle_predictions_total{model="near"}', values: 0+280000x20}
      - {series: 'guard_expected_brittle_ratio{model="near"}', values: 0.25x20}
      - {series: 'guard_calibration_rows{model="near"}', values: 1500x20}
      - {series: 'guard_predictions_total{model="high"}', values: 0+1000000x20}
      - {series: 'guard_brittle_predictions_total{model="high"}', values: 0+300000x20}
      - {series: 'guard_expected_brittle_ratio{model="high"}', values: 0.25x20}
      - {series: 'guard_calibration_rows{model="high"}', values: 1500x20}
      - {series: 'guard_predictions_total{model="low"}', values: 0+1000000x20}
      - {series: 'guard_brittle_predictions_total{model="low"}', values: 0+200000x20}
      - {series: 'guard_expected_brittle_ratio{model="low"}', values: 0.25x20}
      - {series: 'guard_calibration_rows{model="low"}', values: 1500x20}
    alert_rule_test:
      - alertname: GuardBrittleRateHigh
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: high, window: 15m, severity: warning}
            exp_annotations:
              summary: high flagged 30% of its rows in 15m, more than calibration explains.
              runbook_url: https://docs.example/margin-guard/operating.md#guardbrittleratehigh
      - alertname: GuardBrittleRateLow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: low, window: 15m, severity: warning}
            exp_annotations:
              summary: low flagged 20% of its rows in 15m, fewer than calibration explains.
              runbook_url: https://docs.example/margin-guard/operating.md#guardbrittleratelow

  - name: idle and very light traffic raise nothing, and light traffic is judged over hours
    interval: 1m
    input_series:
      - {series: 'guard_predictions_total{model="idle"}', values: 0x400}
      - {series: 'guard_brittle_predictions_total{model="idle"}', values: 0x400}
      - {series: 'guard_expected_brittle_ratio{model="idle"}', values: 0.25x400}
      - {series: 'guard_calibration_rows{model="idle"}', values: 1500x400}
      - {series: 'guard_predictions_total{model="trickle"}', values: 0+1x400}
      - {series: 'guard_brittle_predictions_total{model="trickle"}', values: 0+1x400}
      - {series: 'guard_expected_brittle_ratio{model="trickle"}', values: 0.25x400}
      - {series: 'guard_calibration_rows{model="trickle"}', values: 1500x400}
      - {series: 'guard_predictions_total{model="stopped"}', values: 0+10x300 3000x99}
      - {series: 'guard_brittle_predictions_total{model="stopped"}', values: 0+10x300 3000x99}
      - {series: 'guard_expected_brittle_ratio{model="stopped"}', values: 0.25x400}
      - {series: 'guard_calibration_rows{model="stopped"}', values: 1500x400}
      - {series: 'guard_predictions_total{model="light"}', values: 0+10x400}
      - {series: 'guard_brittle_predictions_total{model="light"}', values: 0+4x400}
      - {series: 'guard_expected_brittle_ratio{model="light"}', values: 0.25x400}
      - {series: 'guard_calibration_rows{model="light"}', values: 1500x400}
    promql_expr_test:
      - expr: count by (alertname, model, window) (ALERTS)
        eval_time: 400m
        exp_samples:
          - {labels: '{alertname="GuardBrittleRateHigh", model="light", window="6h"}', value: 1}

  - name: a restart into a new calibration raises nothing, and then the new one is the baseline
    interval: 1m
    input_series:
      - {series: 'guard_predictions_total{model="m"}', values: 0+10000x19 0+10000x40}
      - {series: 'guard_brittle_predictions_total{model="m"}', values: 0+4000x19 0+1000x19 23000+4000x20}
      - {series: 'guard_expected_brittle_ratio{model="m"}', values: 0.4x19 0.1x40}
      - {series: 'guard_calibration_rows{model="m"}', values: 1500x60}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS[40m])', eval_time: 39m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: [{labels: '{alertname="GuardBrittleRateHigh"}', value: 1}]

  - name: margins shift either way, though the flagged share need not
    interval: 1m
    input_series:
      - {series: 'guard_predictions_total{model="same"}', values: 0+10000x20}
      - {series: 'guard_margin_eps_bucket{model="same", le="2.0"}', values: 0+5400x20}
      - {series: 'guard_calibration_margin_eps_bucket{model="same", le="2.0"}', values: 750x20}
      - {series: 'guard_calibration_margin_eps_count{model="same"}', values: 1500x20}
      - {series: 'guard_calibration_rows{model="same"}', values: 1500x20}
      - {series: 'guard_predictions_total{model="nearer"}', values: 0+10000x20}
      - {series: 'guard_margin_eps_bucket{model="nearer", le="2.0"}', values: 0+5600x20}
      # A managed Prometheus may keep only a histogram's growth, so this one reads as empty.
      - {series: 'guard_calibration_margin_ratio{model="nearer", up_to="2.0"}', values: 0.5x20}
      - {series: 'guard_calibration_margin_eps_bucket{model="nearer", le="2.0"}', values: 0x20}
      - {series: 'guard_calibration_margin_eps_count{model="nearer"}', values: 0x20}
      - {series: 'guard_calibration_rows{model="nearer"}', values: 1500x20}
      - {series: 'guard_predictions_total{model="farther"}', values: 0+10000x20}
      - {series: 'guard_margin_eps_bucket{model="farther", le="2.0"}', values: 0+4400x20}
      - {series: 'guard_calibration_margin_eps_bucket{model="farther", le="2.0"}', values: 750x20}
      - {series: 'guard_calibration_margin_eps_count{model="farther"}', values: 1500x20}
      - {series: 'guard_calibration_rows{model="farther"}', values: 1500x20}
    promql_expr_test:
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GuardMarginShift", model="nearer"}', value: 1}
          - {labels: '{alertname="GuardMarginShift", model="farther"}', value: 1}

  - name: one stale replica is enough, as is one refused reload
    interval: 1m
    input_series:
      - {series: 'guard_calibration_stale{model="m", instance="a"}', values: 0x10}
      - {series: 'guard_calibration_stale{model="m", instance="b"}', values: 0x4 1x5}
      - {series: 'guard_reloads_total{model="m", outcome="refused"}', values: 0x4 1x5}
      - {series: 'guard_reloads_total{model="fine", outcome="loaded"}', values: 0x4 1x5}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="GuardCalibrationStale", model="m"}', value: 1}
          - {labels: '{alertname="GuardReloadRefused", model="m"}', value: 1}

  - name: a failed audit fires until its calibration is replaced
    interval: 1m
    input_series:
      - {series: 'guard_audit_failed{model="m", calibration_id="old"}', values: 0x4 1x20}
      - {series: 'guard_calibration_info{model="m", calibration_id="old"}', values: 1x9 stale}
      - {series: 'guard_calibration_info{model="m", calibration_id="new"}', values: _x10 1x15}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{alertname="GuardAuditFailed"}', value: 1}]
      - {expr: ALERTS, eval_time: 12m, exp_samples: []}

  - name: an audit is overdue after two days, where there is a capture or once was an audit
    interval: 4m
    input_series:
      - {series: 'guard_calibration_info{model="unaudited"}', values: 1x740}
      - {series: 'guard_calibration_info{model="never"}', values: 1x740}
      - {series: 'guard_capture_rows{model="never"}', values: 100x740}
      - {series: 'guard_calibration_info{model="once"}', values: 1x740}
      - {series: 'guard_audit_timestamp_seconds{model="once"}', values: 0x740}
      - {series: 'guard_calibration_info{model="daily"}', values: 1x740}
      - {series: 'guard_capture_rows{model="daily"}', values: 100x740}
      - {series: 'guard_audit_timestamp_seconds{model="daily"}', values: 0x359 86400x380}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 47h, exp_samples: []}
      - expr: count by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 49h
        exp_samples:
          - {labels: '{alertname="GuardAuditOverdue", model="never"}', value: 1}
          - {labels: '{alertname="GuardAuditOverdue", model="once"}', value: 1}

  - name: failures are told apart by whose fault they are, and a few raise nothing
    interval: 1m
    input_series:
      - {series: 'guard_requests_total{model="broken", code="OK"}', values: 0+1000x30}
      - {series: 'guard_requests_total{model="broken", code="INTERNAL"}', values: 0+20x30}
      - {series: 'guard_requests_total{model="busy", code="OK"}', values: 0+1000x30}
      - {series: 'guard_requests_total{model="busy", code="RESOURCE_EXHAUSTED"}', values: 0+20x30}
      - {series: 'guard_requests_total{model="misused", code="OK"}', values: 0+100x30}
      - {series: 'guard_requests_total{model="misused", code="INVALID_ARGUMENT"}', values: 0+20x30}
      - {series: 'guard_requests_total{model="fine", code="OK"}', values: 0+1000x30}
      - {series: 'guard_requests_total{model="fine", code="INTERNAL"}', values: 0+5x30}
      - {series: 'guard_requests_total{model="fine", code="INVALID_ARGUMENT"}', values: 0+20x30}
      - {series: 'guard_requests_total{model="quiet", code="INTERNAL"}', values: 0+0.5x30}
      - {series: 'guard_capture_failures_total{model="full"}', values: 0+1x30}
      - {series: 'guard_capture_failures_total{model="fine"}', values: 0 1x29}
    promql_expr_test:
      - expr: count by (alertname, model) (last_over_time(ALERTS{alertstate="firing"}[30m]))
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GuardErrors", model="broken"}', value: 1}
          - {labels: '{alertname="GuardSheddingLoad", model="busy"}', value: 1}
          - {labels: '{alertname="GuardBadRequests", model="misused"}', value: 1}
          - {labels: '{alertname="GuardCaptureFailing", model="full"}', value: 1}

  - name: one replica goes down, then the other, under any job's name
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="a"}', values: 1x4 0x30}
      - {series: 'guard_calibration_info{job="pods", instance="a", model="m"}', values: 1x4 stale}
      - {series: 'up{job="pods", instance="b"}', values: 1x19 stale}
      - {series: 'guard_calibration_info{job="pods", instance="b", model="m"}', values: 1x19 stale}
      - {series: 'up{job="pods", instance="another-program"}', values: 0x35}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="GuardReplicaDown", instance="a"}', value: 1}]
    alert_rule_test:
      - alertname: GuardDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations:
              summary: No replica of m answers.
              runbook_url: https://docs.example/margin-guard/operating.md#guarddown

  - name: a guard that never came up
    interval: 1m
    input_series:
      - {series: 'up{job="margin-guard", instance="a"}', values: 0x5}
    alert_rule_test:
      - alertname: GuardDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: margin-guard, severity: critical}
            exp_annotations:
              summary: No replica of margin-guard answers.
              runbook_url: https://docs.example/margin-guard/operating.md#guarddown

  - name: uncovered rows alert by reason, unless they are few or the model is stale
    interval: 1m
    input_series:
      - {series: 'guard_predictions_total{model="raw"}', values: 0+1000x20}
      - {series: 'guard_uncovered_predictions_total{model="raw", reason="out_of_bounds"}', values: 0+250x20}
      - {series: 'guard_uncovered_predictions_total{model="raw", reason="shape"}', values: 0+5x20}
      - {series: 'guard_predictions_total{model="idle"}', values: 0+1x20}
      - {series: 'guard_uncovered_predictions_total{model="idle", reason="shape"}', values: 0x9 1x10}
      - {series: 'guard_predictions_total{model="stale"}', values: 0+1000x20}
      - {series: 'guard_uncovered_predictions_total{model="stale", reason="stale_model"}', values: 0+1000x20}
      - {series: 'guard_calibration_stale{model="stale"}', values: 1x20}
    alert_rule_test:
      - alertname: GuardUncoveredRows
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: raw, reason: out_of_bounds, severity: warning}
            exp_annotations:
              summary: "The calibration of raw does not cover 25% of its rows: out_of_bounds."
              runbook_url: https://docs.example/margin-guard/operating.md#guarduncoveredrows

  - name: a failed gate alerts
    interval: 1m
    input_series:
      - {series: 'guard_calibration_failed_gates{model="good"}', values: 0x10}
      - {series: 'guard_calibration_failed_gates{model="bad"}', values: 2x10}
    alert_rule_test:
      - alertname: GuardGateFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations:
              summary: The bundle that serves bad failed a gate in calibration.
              runbook_url: https://docs.example/margin-guard/operating.md#guardgatefailed

  - name: one namespace's audit does not speak for another's
    interval: 4m
    input_series:
      - {series: 'guard_calibration_info{namespace="a", model="m", calibration_id="1"}', values: 1x740}
      - {series: 'guard_audit_timestamp_seconds{namespace="a", model="m"}', values: 0x359 86400x380}
      - {series: 'guard_calibration_info{namespace="b", model="m", calibration_id="2"}', values: 1x740}
      - {series: 'guard_audit_timestamp_seconds{namespace="b", model="m"}', values: 0x740}
      - {series: 'guard_audit_failed{namespace="b", model="m", calibration_id="1"}', values: 1x740}
      - {series: 'guard_calibration_info{namespace="c", model="m", calibration_id="1"}', values: 1x740}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 49h
        exp_samples: [{labels: '{alertname="GuardAuditOverdue", namespace="b"}', value: 1}]

  - name: a rejection is no error, a missed deadline is, and actions that fail alert
    interval: 1m
    input_series:
      - {series: 'guard_requests_total{model="strict", code="OK"}', values: 0+700x30}
      - {series: 'guard_requests_total{model="strict", code="FAILED_PRECONDITION"}', values: 0+300x30}
      - {series: 'guard_rejected_requests_total{model="strict"}', values: 0+300x30}
      - {series: 'guard_requests_total{model="hung", code="DEADLINE_EXCEEDED"}', values: 0+20x30}
      - {series: 'guard_rejected_requests_total{model="hung"}', values: 0x30}
      - {series: 'guard_fallback_rows_total{model="slow", outcome="answered"}', values: 0+80x30}
      - {series: 'guard_fallback_rows_total{model="slow", outcome="late"}', values: 0+20x30}
      - {series: 'guard_fallback_rows_total{model="fine", outcome="answered"}', values: 0+99x30}
      - {series: 'guard_fallback_rows_total{model="fine", outcome="failed"}', values: 0+2x30}
      - {series: 'guard_review_log_rows_total{model="full", outcome="failed"}', values: 0+1x30}
      - {series: 'guard_review_log_rows_total{model="fine", outcome="written"}', values: 0+99x30}
      - {series: 'guard_review_input_rows_total{model="full", outcome="over_quota"}', values: 0+1x30}
      - {series: 'guard_review_input_rows_total{model="fine", outcome="unreadable"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname, model) (last_over_time(ALERTS{alertstate="firing"}[30m]))
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GuardErrors", model="hung"}', value: 1}
          - {labels: '{alertname="GuardFallbackFailing", model="slow"}', value: 1}
          - {labels: '{alertname="GuardReviewInputsNotKept", model="full"}', value: 1}
          - {labels: '{alertname="GuardReviewLogFailing", model="full"}', value: 1}
