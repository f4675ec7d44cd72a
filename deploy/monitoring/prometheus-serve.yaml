# For a Prometheus on the host of `kvbaton serve`. The gateway lists the targets to scrape.
global: {scrape_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: kvbaton
    http_sd_configs:
      - url: http://127.0.0.1:8000/metrics/targets
        refresh_interval: 15s
        # With --api-key, add: authorization: {credentials_file: FILE}
