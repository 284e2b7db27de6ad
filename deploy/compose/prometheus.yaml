global:
  scrape_interval: 5s
scrape_configs:
  - job_name: triton-lm
    static_configs:
      - targets: ["triton-lm:8002"]
