# One replica for each GPU, behind HAProxy with TLS, with Prometheus on localhost:9090 and Grafana on 3000.
#
#   docker compose -f deploy/replicas.yml up
#
# It needs secrets/tokens and secrets/tls.pem beside this file: see docs/deployment.md.

name: gradwire-replicas

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-replica: &replica
  <<: *service
  build: {context: .., target: gpu}
  environment:
    GRADWIRE_TOKEN_FILE: /run/secrets/tokens
  secrets: [tokens]
  volumes: ["cache:/opt/cache"]
  # A server takes its limits from this. Without it, each would count on half of the host's memory.
  mem_limit: ${GRADWIRE_REPLICA_MEMORY:-32g}
  stop_grace_period: 70s  # more than --drain-seconds
  networks:
    default:
      aliases: [replica]  # HAProxy and Prometheus find every replica by this name

services:
  # Keep one of these for each GPU.
  gpu0:
    <<: *replica
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}
  gpu1:
    <<: *replica
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}

  proxy:
    <<: *service
    image: haproxy:2.6-bookworm
    ports: ["${GRADWIRE_PORT:-50051}:50051"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    secrets: [tls.pem]

  prometheus:
    <<: *service
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone on this host may look, and there is no account that could change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/gradwire.json
      GF_LOG_MODE: console
    tmpfs: [/tmp]
    volumes:
      - ./grafana:/etc/grafana/provisioning:ro
      - grafana:/var/lib/grafana

secrets:
  tokens: {file: ./secrets/tokens}
  tls.pem: {file: ./secrets/tls.pem}

volumes:
  metrics:
  grafana:
  cache:  # of machine code; it may be removed at any time
