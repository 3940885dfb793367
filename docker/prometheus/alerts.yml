# What to do about each alert is in docs/deploy.md. A `filter` annotation picks the calls behind it.
groups:
  - name: mcp-audit-traffic
    rules:
      # A series begins with its first calls already counted, and increase() alone would miss them. So a series that a
      # working recorder did not report five minutes ago counts in full.
      - record: server_method_status:mcp_audit_calls:increase5m
        expr: |
          sum by (server, method, status) (
            (mcp_audit_calls_total - mcp_audit_calls_total offset 5m >= 0)
            or (mcp_audit_calls_total and on (job, instance) mcp_audit_store_up offset 5m == 1)
            or increase(mcp_audit_calls_total[5m])
          )

      # Left out: what the proxy refused, which any stranger can cause, and probes that fail by design.
      - alert: McpErrorRatio
        expr: |
          (
            sum by (server) (server_method_status:mcp_audit_calls:increase5m{
              status!~"denied|ok|cancelled", method!~"server/discover|other"
            }) >= 5
          ) / sum by (server) (server_method_status:mcp_audit_calls:increase5m{
            status!="denied", method!~"server/discover|other"
          }) > 0.2
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.server }} fail."
          filter: 'server:{{ printf "%q" $labels.server }} status:error -status:denied since:15m'

      - alert: McpServerUnreachable
        expr: |
          sum by (server) (server_method_status:mcp_audit_calls:increase5m{status="transport_error"}) >= 2
          unless sum by (server) (increase(mcp_audit_calls_total{status=~"ok|tool_error|rpc_error|unsupported"}[1m])) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Connections to {{ $labels.server }} fail, and it answers nothing."
          filter: 'server:{{ printf "%q" $labels.server }} status:transport_error since:15m'

      - alert: McpCallStuck
        expr: max by (server) (mcp_audit_oldest_pending_seconds) > 300
        labels: { severity: warning }
        annotations:
          summary: "A call to {{ $labels.server }} has had no answer for {{ $value | humanizeDuration }}."
          filter: 'server:{{ printf "%q" $labels.server }} status:pending duration:>5m'

      - alert: McpToolDrift
        expr: sum by (server) (increase(mcp_audit_findings_total{kind="drift"}[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The tools of {{ $labels.server }} changed within the last hour."
          filter: 'server:{{ printf "%q" $labels.server }} method:tools/list since:1h'

      - alert: McpCallsDenied
        expr: sum by (server) (server_method_status:mcp_audit_calls:increase5m{status="denied"}) >= 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanize }} calls to {{ $labels.server }} were denied in five minutes."
          filter: 'server:{{ printf "%q" $labels.server }} status:denied since:15m'

  - name: mcp-audit-recorder
    rules:
      - alert: McpAuditDown
        expr: up{job="mcp-audit"} == 0 or absent(up{job="mcp-audit"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'Prometheus cannot scrape {{ or $labels.instance "any recorder" }}.'

      # Traffic goes on, but the alerts on traffic are blind.
      - alert: McpAuditStoreDown
        expr: mcp_audit_store_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read its database."

      - alert: McpAuditIndexLag
        expr: mcp_audit_index_lag_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The record of {{ $labels.instance }} is {{ $value | humanizeDuration }} behind its traffic."

      - alert: McpAuditEventsSetAside
        expr: mcp_audit_set_aside_waiting > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has set aside {{ $value }} events that it could not index."

      - alert: McpAuditUnrecordedFrames
        expr: increase(mcp_audit_unrecorded_frames_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} forwarded traffic that it could not record."

      - alert: McpAuditReloadFailed
        expr: mcp_audit_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not load its changed settings."

      - alert: McpAuditNotificationsFailing
        expr: sum by (job, instance) (increase(mcp_audit_notifications_total{outcome="failed"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot deliver notifications."

      # The second half warns while there is time: it looks four hours ahead, once there is an hour to go by.
      - alert: McpAuditDiskLow
        expr: |
          mcp_audit_disk_free_bytes < 2 * 1024^3
          or (
            mcp_audit_disk_free_bytes
            and predict_linear(mcp_audit_disk_free_bytes[1h], 4 * 3600) < 0
            and mcp_audit_disk_free_bytes offset 1h
          )
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is running out of disk, with {{ $value | humanize1024 }}B left."
