# One replica for each GPU, behind HAProxy with TLS, and Prometheus on localhost:9090.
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

secrets:
  tokens: {file: ./secrets/tokens}
  tls.pem: {file: ./secrets/tls.pem}

volumes:
  metrics:
