# Scrapes a router on this machine: prometheus --config.file deploy/monitoring/prometheus.yaml
global: {scrape_interval: 5s, evaluation_interval: 5s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: warmroute
    static_configs:
      - targets: ["127.0.0.1:29000"]  # add each worker's or sidecar's port for the dashboard's last row
