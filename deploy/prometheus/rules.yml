# Recording and alerting rules for margin-guard. docs/operating.md explains each alert.
#
# Every baseline comes from the guard's own metrics, so there is nothing to edit for a model or a
# new calibration. Replicas are summed by `namespace` and `model`; `namespace` may be absent.
groups:
  - name: margin-guard
    rules:
      # Set `url` to the address of your copy of docs/operating.md. Each alert links to its own
      # entry there. This is a rule because an external label would be added to every series.
      - record: guard:runbook:info
        labels: {url: "https://docs.example/margin-guard/operating.md"}
        expr: vector(1)

      # Drift is judged over 15 minutes, and also over 6 hours where traffic averages under 2,000
      # rows in 15 minutes. A window is judged only if it holds 500 rows and traffic still flows.
      # The rules below depend on these two, and so have the same conditions.
      - record: model:guard_predictions:increase
        labels: {window: 15m}
        expr: sum by (namespace, model) (increase(guard_predictions_total[15m])) >= 500
      - record: model:guard_predictions:increase
        labels: {window: 6h}
        expr: |
          (sum by (namespace, model) (increase(guard_predictions_total[6h])) >= 500 < 48000)
          and sum by (namespace, model) (increase(guard_predictions_total[15m])) > 0

      # A share reads both of its counts in one query. A scrape can land between two rules, and
      # the share would then be off by all the rows that it brought.
      - record: model:guard_brittle:ratio
        labels: {window: 15m}
        expr: |
          sum by (namespace, model) (increase(guard_brittle_predictions_total[15m]))
          / sum by (namespace, model) (increase(guard_predictions_total[15m]))
          and on (namespace, model) model:guard_predictions:increase{window="15m"}
      - record: model:guard_brittle:ratio
        labels: {window: 6h}
        expr: |
          sum by (namespace, model) (increase(guard_brittle_predictions_total[6h]))
          / sum by (namespace, model) (increase(guard_predictions_total[6h]))
          and on (namespace, model) model:guard_predictions:increase{window="6h"}

      - record: model_le:guard_margin_eps:share
        labels: {window: 15m}
        expr: |
          sum by (namespace, model, le) (increase(guard_margin_eps_bucket[15m]))
          / ignoring (le) group_left sum by (namespace, model) (increase(guard_predictions_total[15m]))
          and on (namespace, model) model:guard_predictions:increase{window="15m"}
      - record: model_le:guard_margin_eps:share
        labels: {window: 6h}
        expr: |
          sum by (namespace, model, le) (increase(guard_margin_eps_bucket[6h]))
          / ignoring (le) group_left sum by (namespace, model) (increase(guard_predictions_total[6h]))
          and on (namespace, model) model:guard_predictions:increase{window="6h"}

      # These are the baselines from calibration. A window may span a rollout, so each baseline is
      # a range that covers every calibration that any replica served in the window.
      - record: model:guard_expected_brittle_ratio:max
        labels: {window: 15m}
        expr: max by (namespace, model) (max_over_time(guard_expected_brittle_ratio[15m]))
      - record: model:guard_expected_brittle_ratio:max
        labels: {window: 6h}
        expr: max by (namespace, model) (max_over_time(guard_expected_brittle_ratio[6h]))
      - record: model:guard_expected_brittle_ratio:min
        labels: {window: 15m}
        expr: min by (namespace, model) (min_over_time(guard_expected_brittle_ratio[15m]))
      - record: model:guard_expected_brittle_ratio:min
        labels: {window: 6h}
        expr: min by (namespace, model) (min_over_time(guard_expected_brittle_ratio[6h]))

      # The share of held-out margins up to each bound. The gauges come first, since a managed
      # Prometheus may keep only a histogram's growth. The histogram stands in where they are absent.
      - record: instance_le:guard_calibration_margin_eps:share
        expr: |
          max without (up_to) (
            label_replace(guard_calibration_margin_ratio, "le", "$1", "up_to", "(.+)"))
          or (guard_calibration_margin_eps_bucket
            / ignoring (le) group_left guard_calibration_margin_eps_count)
      - record: model_le:guard_calibration_margin_eps:max_share
        labels: {window: 15m}
        expr: |
          max by (namespace, model, le) (
            max_over_time(instance_le:guard_calibration_margin_eps:share[15m]))
      - record: model_le:guard_calibration_margin_eps:max_share
        labels: {window: 6h}
        expr: |
          max by (namespace, model, le) (
            max_over_time(instance_le:guard_calibration_margin_eps:share[6h]))
      - record: model_le:guard_calibration_margin_eps:min_share
        labels: {window: 15m}
        expr: |
          min by (namespace, model, le) (
            min_over_time(instance_le:guard_calibration_margin_eps:share[15m]))
      - record: model_le:guard_calibration_margin_eps:min_share
        labels: {window: 6h}
        expr: |
          min by (namespace, model, le) (
            min_over_time(instance_le:guard_calibration_margin_eps:share[6h]))

      # The window's n rows and the m held-out rows are both samples, so the limits widen with
      # sqrt(1/n + 1/m). That takes rows as independent. Replicas share one calibration, so m is
      # not summed.
      - record: model:guard_sampling_error:scale
        expr: |
          sqrt(
            1 / model:guard_predictions:increase
            + ignoring (window) group_left
            1 / min by (namespace, model) (min_over_time(guard_calibration_rows[6h])))

      # asin(sqrt(share)) has a standard error of half that scale, whatever the share. The band is
      # 3.3 standard errors to either side, which unchanged traffic leaves in 1 window of 1,000.
      - record: model:guard_brittle:ratio_upper
        expr: |
          sin(clamp_max(
            asin(sqrt(model:guard_expected_brittle_ratio:max))
            + 3.3 / 2 * model:guard_sampling_error:scale, pi() / 2)) ^ 2
      - record: model:guard_brittle:ratio_lower
        expr: |
          sin(clamp_min(
            asin(sqrt(model:guard_expected_brittle_ratio:min))
            - 3.3 / 2 * model:guard_sampling_error:scale, 0)) ^ 2

      # The two-sample Kolmogorov-Smirnov distance, at the buckets' bounds, and its critical value
      # for 1 window in 1,000.
      - record: model:guard_margin_shift:distance
        expr: |
          max without (le) (clamp_min(
            (model_le:guard_margin_eps:share - model_le:guard_calibration_margin_eps:max_share > 0)
            or (model_le:guard_calibration_margin_eps:min_share - model_le:guard_margin_eps:share),
            0))
      - record: model:guard_margin_shift:limit
        expr: 1.95 * model:guard_sampling_error:scale

      - record: model_code:guard_requests:increase5m
        expr: sum by (namespace, model, code) (increase(guard_requests_total[5m]))
      - record: model:guard_requests:increase5m
        expr: sum without (code) (model_code:guard_requests:increase5m)
      - record: model:guard_rejected_requests:increase5m
        expr: sum by (namespace, model) (increase(guard_rejected_requests_total[5m]))

      - alert: GuardBrittleRateHigh
        expr: model:guard_brittle:ratio > model:guard_brittle:ratio_upper
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} flagged {{ $value | humanizePercentage }} of its rows in
            {{ $labels.window }}, more than calibration explains.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardbrittleratehigh'

      - alert: GuardBrittleRateLow
        expr: model:guard_brittle:ratio < model:guard_brittle:ratio_lower
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} flagged {{ $value | humanizePercentage }} of its rows in
            {{ $labels.window }}, fewer than calibration explains.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardbrittleratelow'

      - alert: GuardMarginShift
        expr: model:guard_margin_shift:distance > model:guard_margin_shift:limit
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            Over {{ $labels.window }}, the margins of {{ $labels.model }} differ from those in
            calibration by {{ $value | humanizePercentage }} of rows.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardmarginshift'

      - alert: GuardCalibrationStale
        expr: max by (namespace, model) (guard_calibration_stale) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} is not the model that was calibrated, so every row is flagged."
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardcalibrationstale'

      # A stale model is left out, since it raises GuardCalibrationStale.
      - alert: GuardUncoveredRows
        expr: |
          (sum by (namespace, model, reason) (increase(guard_uncovered_predictions_total[15m])) >= 10)
          / ignoring (reason) group_left
          sum by (namespace, model) (increase(guard_predictions_total[15m])) > 0.01
          unless on (namespace, model) max_over_time(guard_calibration_stale[15m]) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The calibration of {{ $labels.model }} does not cover
            {{ $value | humanizePercentage }} of its rows: {{ $labels.reason }}.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guarduncoveredrows'

      - alert: GuardGateFailed
        expr: max by (namespace, model) (guard_calibration_failed_gates) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The bundle that serves {{ $labels.model }} failed a gate in calibration.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardgatefailed'

      # A failed audit counts only while the calibration that it judged is still served.
      - alert: GuardAuditFailed
        expr: |
          max by (namespace, model, calibration_id) (guard_audit_failed) == 1
          and on (namespace, model, calibration_id) guard_calibration_info
        labels: {severity: critical}
        annotations:
          summary: The promise of {{ $labels.model }} failed its audit.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardauditfailed'

      - alert: GuardAuditOverdue
        expr: |
          max by (namespace, model) (
            (guard_calibration_info and on (namespace, model) (
              guard_audit_timestamp_seconds
              or (guard_capture_rows and on (namespace, model) guard_capture_rows offset 2d)))
            unless on (namespace, model) (time() - guard_audit_timestamp_seconds < 2 * 86400))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has not been audited for two days."
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardauditoverdue'

      - alert: GuardCaptureFailing
        expr: sum by (namespace, model) (increase(guard_capture_failures_total[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Rows of {{ $labels.model }} cannot be captured. Requests are not affected.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardcapturefailing'

      - alert: GuardFallbackFailing
        expr: |
          (sum by (namespace, model) (increase(guard_fallback_rows_total{outcome!="answered"}[5m])) >= 5)
          / sum by (namespace, model) (increase(guard_fallback_rows_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The fallback of {{ $labels.model }} fails or is late for
            {{ $value | humanizePercentage }} of flagged rows.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardfallbackfailing'

      - alert: GuardReviewLogFailing
        expr: |
          sum by (namespace, model) (increase(guard_review_log_rows_total{outcome!="written"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Flagged rows of {{ $labels.model }} are missing from the review log.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardreviewlogfailing'

      - alert: GuardReviewInputsNotKept
        expr: |
          sum by (namespace, model) (increase(guard_review_input_rows_total{outcome=~"over_quota|failed|dropped"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Flagged inputs of {{ $labels.model }} are not being kept for review.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardreviewinputsnotkept'

      # A rejection for a flagged row has the status FAILED_PRECONDITION, and is no error.
      - alert: GuardErrors
        expr: |
          ((sum without (code) (model_code:guard_requests:increase5m{
            code=~"INTERNAL|UNKNOWN|UNAVAILABLE|FAILED_PRECONDITION|DEADLINE_EXCEEDED|DATA_LOSS"
          }) - (model:guard_rejected_requests:increase5m or 0 * model:guard_requests:increase5m)) >= 5)
          / model:guard_requests:increase5m > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guarderrors'

      - alert: GuardBadRequests
        expr: |
          (sum without (code) (model_code:guard_requests:increase5m{
            code=~"INVALID_ARGUMENT|NOT_FOUND"
          }) >= 20) / model:guard_requests:increase5m > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests for {{ $labels.model }} are refused
            as malformed.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardbadrequests'

      - alert: GuardSheddingLoad
        expr: |
          (sum without (code) (model_code:guard_requests:increase5m{code="RESOURCE_EXHAUSTED"}) >= 5)
          / model:guard_requests:increase5m > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests for {{ $labels.model }} are shed.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardsheddingload'

      - alert: GuardReloadRefused
        expr: |
          sum by (namespace, model) (increase(guard_reloads_total{outcome="refused"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A new bundle for {{ $labels.model }} was refused, and the old one serves on.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardreloadrefused'

      # This fires for a model that no replica serves any more, whatever its job is called. It also
      # fires for a job named guard or margin-guard that is down and has served no model.
      - alert: GuardDown
        expr: |
          (max by (namespace, model) (last_over_time(guard_calibration_info[1d]))
            unless max by (namespace, model) (guard_calibration_info))
          or (max by (namespace, job) (up{job=~"(.+/)?(margin-)?guard"}) == 0
            unless on (namespace, job) last_over_time(guard_calibration_info[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ or $labels.model $labels.job }} answers.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guarddown'

      - alert: GuardReplicaDown
        expr: |
          up{job=~"(.+/)?(margin-)?guard"} == 0
          or (up == 0 and on (job, instance) last_over_time(guard_calibration_info[1d]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.instance }} does not answer.
          runbook_url: '{{ query "guard:runbook:info" | first | label "url" }}#guardreplicadown'
