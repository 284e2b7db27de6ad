# The CPU image with Prometheus and Grafana, all on loopback. See docs/containers.md.
services:
  triton-lm:
    image: triton-lm:cpu
    build:
      context: ../..
      args: [BASE=debian:bookworm-slim, PIP_EXTRA_INDEX_URL]
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --precision=${PRECISION:-int8}
      - --
      - --metrics-address=0.0.0.0 # for Prometheus, even with a key
    environment: [HF_TOKEN, TRITON_LM_API_KEY]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8080:8080"] # with a key, only 8080 answers
    volumes: ["cache:/cache"]
    shm_size: 1g
    stop_grace_period: 45s # requests drain for up to 30 s

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # to view; the port is on loopback
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./dashboard.json:/etc/grafana/dashboard.json:ro

volumes:
  cache:
