global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: mcp-audit
    static_configs:
      # One admin listener for each replica.
      - targets: ["proxy:7001"]
