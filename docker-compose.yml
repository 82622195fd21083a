# One server for the jobs of this host, on localhost:50051.
#
#   docker compose up gpu    on the first GPU
#   docker compose up cpu    without one
#
# It asks for no token, so its port is published on loopback only. To serve other hosts, use deploy/replicas.yml.

name: gradwire

x-server: &server
  environment:
    GRADWIRE_ALLOW_ANONYMOUS: "yes"
  ports: ["127.0.0.1:${GRADWIRE_PORT:-50051}:50051"]
  volumes: ["cache:/opt/cache"]
  restart: unless-stopped
  stop_grace_period: 70s  # more than --drain-seconds
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # which rotates

services:
  gpu:
    <<: *server
    profiles: [gpu]
    image: gradwire:gpu
    build: {context: ., target: gpu}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  cpu:
    <<: *server
    profiles: [cpu]
    image: gradwire:cpu
    build: {context: ., target: cpu}

volumes:
  cache:  # of machine code; it may be removed at any time
