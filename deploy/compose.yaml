# A mesh on CPUs, with Prometheus and Grafana. docs/deploying.md has the commands.
name: kvbaton

x-mesh: &mesh
  KVBATON_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  KVBATON_HOST: 0.0.0.0
  KVBATON_METRICS_PORT: "9100"
  KVBATON_MESH_TOKEN: ${MESH_SECRET:?set it to random letters and digits}
  KVBATON_REDIS_URL: redis://:${MESH_SECRET}@redis:6379
  HF_TOKEN: ${HF_TOKEN:-}

x-front: &front
  <<: *mesh
  KVBATON_API_KEY: ${KVBATON_API_KEY:?set the key that clients are to show}
  KVBATON_ADMIN_KEY: ${KVBATON_ADMIN_KEY:-}

x-service: &service
  image: kvbaton:cpu
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 930s # --drain-timeout plus a margin
  volumes: [cache:/home/kvbaton/.cache]
  depends_on: [redis]

# A group sizes its threads and its KV pool from its container's limits.
x-group: &group
  <<: *service
  environment: *mesh
  cpus: ${GROUP_CPUS:-2}
  mem_limit: ${GROUP_MEMORY:-4g}

services:
  prefill:
    <<: *group
    command: [prefill]
  decode:
    <<: *group
    command: [decode]
  router:
    <<: *service
    command: [router]
    environment: *front
    ports: ["127.0.0.1:50051:50051"]
  gateway:
    <<: *service
    command: [gateway]
    environment: *front
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8000/health"]
      start_period: 10m

  redis:
    image: redis:7-alpine
    command: [redis-server, --save, "", --requirepass, "${MESH_SECRET}"]
    restart: unless-stopped
  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/monitoring/prometheus-compose.yaml]
    volumes: ["./monitoring:/monitoring:ro"]
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /monitoring/dashboard.json
    volumes:
      - ./monitoring:/monitoring:ro
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  cache:
