# Serves the bundle $BUNDLES/$MODEL, with Prometheus, Alertmanager and Grafana beside it. Every port
# is published on loopback only.
#
#   export BUNDLES=/path/to/bundles MODEL=name GRAFANA_PASSWORD=...
#   docker compose -f deploy/compose.yaml up
#
# These variables are optional:
#   CAPTURE=1          keeps a sample of live inputs, for audits
#   REVIEW_LOG=1       logs each flagged row to /review/flagged.jsonl
#   ON_BRITTLE=reject  refuses requests that have a flagged row
#
# With the same variables, this audits the capture:
#   docker compose -f deploy/compose.yaml run --rm audit
name: margin-guard

# A mount keeps showing a folder after that folder is replaced, so we mount the bundle's parent.
# Set BUNDLE in place of BUNDLES to mount one bundle's own folder, which then cannot be swapped.
x-bundle: &bundle
  type: bind
  source: ${BUNDLES:-${BUNDLE:-/set-BUNDLES-to-the-folder-that-holds-your-bundle}}
  target: /bundles
  read_only: true
x-path: &path /bundles/${BUNDLES:+${MODEL:-model}}

services:
  guard:
    build: {context: .., target: serve}
    command: [serve, *path, --watch, --http-port=8000]
    environment:
      GUARD_NAME: ${MODEL:-model}
      GUARD_ON_BRITTLE: ${ON_BRITTLE:-flag}
      GUARD_REVIEW_LOG: ${REVIEW_LOG:+/review/flagged.jsonl}
      # Off unless you set CAPTURE=1: a capture holds your users' inputs.
      GUARD_CAPTURE: ${CAPTURE:+/capture}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
    volumes: [*bundle, "capture:/capture", "review:/review"]
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 30s
    restart: unless-stopped

  audit:
    profiles: [audit]
    build: {context: .., target: calibrate}
    command: [audit, *path, /capture, --metrics-file, /capture/audit.prom]
    volumes: [*bundle, "capture:/capture"]
    cap_drop: [ALL]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["./prometheus/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/margin-guard.json
      # These turn off Grafana's telemetry and its other calls to the internet.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/margin-guard.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/margin-guard.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/margin-guard.json:ro
    restart: unless-stopped

volumes:
  capture:
  review:
  prometheus:
