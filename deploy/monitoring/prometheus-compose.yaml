# For compose.yaml. Compose's DNS resolves a service's name to the addresses of all its containers.
global: {scrape_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: kvbaton
    dns_sd_configs:
      - {names: [prefill, decode, router], type: A, port: 9100, refresh_interval: 5s}
      - {names: [gateway], type: A, port: 8000, refresh_interval: 5s}
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: component}
