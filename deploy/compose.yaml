# Kafka, a replay of generated deliveries, a learner, the monitor and the server.
#
#   export STREAMSGD_TOKEN=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --build
#
# The dashboard is then at http://localhost:8000, and asks for that token.

name: streamsgd

x-environment: &environment
  STREAMSGD_BOOTSTRAP_SERVERS: kafka:9092
  STREAMSGD_TOPIC: deliveries

x-streamsgd: &streamsgd
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment: *environment
  depends_on:
    kafka:
      condition: service_healthy
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

services:
  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "localhost:9092"]
      interval: 10s
      timeout: 15s
      retries: 12

  replay:
    <<: *streamsgd
    command: [replay, deliveries.csv, --until-converged]

  learner:
    <<: *streamsgd
    command: [learn, --target, minutes, --metrics-host, 0.0.0.0, --metrics-port, "9100"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9100/healthz')"]
      start_period: 30s

  monitor:
    <<: *streamsgd
    command: [monitor, --follow]
    restart: unless-stopped

  serve:
    <<: *streamsgd
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *environment
      STREAMSGD_TOKEN: ${STREAMSGD_TOKEN:?set it to a secret of your choice}
    ports:
      - 127.0.0.1:8000:8000
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      start_period: 30s

volumes:
  kafka:
