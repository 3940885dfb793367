# docker compose up                                                  records a demo server
# MCP_AUDIT_TARGET=https://mcp.example.com/mcp docker compose up     records yours
# See docs/grafana.md.
name: mcp-audit

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-ours: &ours
  <<: *confined
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]

services:
  proxy:
    <<: *ours
    entrypoint: [proxy-or-demo.sh, "http://demo:8000/mcp"]
    env_file:
      - { path: .env, required: false }
    environment:
      MCP_AUDIT_TARGET: ${MCP_AUDIT_TARGET:-}
    extra_hosts: ["host.docker.internal:host-gateway"]
    ports:
      - "${PROXY_PORT:-127.0.0.1:7000}:7000"
      - "127.0.0.1:7001:7001"
    volumes:
      - record:/data
    # Time for running calls to finish, and for the journal to be indexed.
    stop_grace_period: 70s
    depends_on: [demo]

  demo:
    <<: *ours
    entrypoint: [python, -m, mcp_audit.interfaces.demo.server, ":8000"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
    # One of its tools hangs on purpose.
    stop_grace_period: 1s

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - metrics:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    environment:
      # There is no account, and so no password. Whoever reaches the port may look, and change nothing.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SNAPSHOTS_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
    ports:
      - "127.0.0.1:${GRAFANA_PORT:-3000}:3000"
    volumes:
      - ./docker/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./docker/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

volumes:
  record:
  metrics:
