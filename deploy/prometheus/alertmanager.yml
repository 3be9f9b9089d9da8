route:
  receiver: operators
  group_by: [namespace, model]
receivers:
  # This receiver sends nothing until you add webhook_configs, slack_configs or the like.
  - name: operators
inhibit_rules:
  # A stale calibration flags every row, which says nothing of the traffic.
  - source_matchers: [alertname="GuardCalibrationStale"]
    target_matchers: [alertname=~"GuardBrittleRateHigh|GuardMarginShift"]
    equal: [namespace, model]
  # Where an alert fires for both windows, send it only once.
  - source_matchers: [window="15m"]
    target_matchers: [window="6h"]
    equal: [alertname, namespace, model]
