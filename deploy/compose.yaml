# export MODELS=/path/to/models RAY_AUTH_TOKEN=$(openssl rand -hex 32) GRAFANA_PASSWORD=...
# docker compose -f deploy/compose.yaml up --build -d
name: graphmill

x-node: &node
  image: graphmill:0.3.0
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 512m
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random string}
  volumes:
    - ${MODELS:?set it to the folder of models}:/models:ro
    - data:/data
    - ./jobs:/etc/graphmill:ro

x-head-is-up: &head-is-up
  head:
    condition: service_healthy

services:
  head:
    <<: *node
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: ray start --block --head --num-cpus=0 --object-store-memory=268435456
    healthcheck:
      test: [CMD, ray, health-check]
      interval: 15s
      start_period: 60s

  worker:
    <<: *node
    depends_on: *head-is-up
    command: >-
      ray start --block --address=head:6379 --num-cpus=${WORKER_CPUS:-2}
      --object-store-memory=268435456
    deploy:
      replicas: ${WORKERS:-2}

  scheduler:
    <<: *node
    depends_on: *head-is-up
    command: >-
      graphmill schedule /etc/graphmill/nightly.yaml
      --address=ray://head:10001 --listen=0.0.0.0:9464
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9464/healthz"]

  pushgateway:
    image: prom/pushgateway:v1.11.0
    restart: unless-stopped
    command: [--persistence.file=/pushgateway/metrics]
    volumes: ["pushgateway:/pushgateway"]
    ports: ["127.0.0.1:9091:9091"]

  prometheus:
    image: prom/prometheus:v2.55.1
    restart: unless-stopped
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to the admin's password}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/graphmill.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/graphmill.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/graphmill.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  data:
  prometheus:
  pushgateway:
