route:
  receiver: operators
  group_by: [namespace, model]
receivers:
  # It sends nothing until you add your own webhook_configs, slack_configs or the like.
  - name: operators
inhibit_rules:
  # A stale calibration flags every row, which says nothing of the traffic.
  - source_matchers: [alertname="GuardCalibrationStale"]
    target_matchers: [alertname=~"GuardBrittleRateHigh|GuardMarginShift"]
    equal: [namespace, model]
  # One window is enough.
  - source_matchers: [window="15m"]
    target_matchers: [window="6h"]
    equal: [alertname, namespace, model]
