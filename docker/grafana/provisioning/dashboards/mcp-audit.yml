apiVersion: 1

providers:
  - name: mcp-audit
    folder: mcp-audit
    type: file
    options:
      path: /etc/grafana/dashboards
