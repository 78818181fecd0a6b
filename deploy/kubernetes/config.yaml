# Any option can be set here, as STREAMSGD_ and its name. The server also needs a token:
#
#   kubectl create secret generic streamsgd --from-literal=token="$(openssl rand -hex 16)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamsgd
data:
  STREAMSGD_BOOTSTRAP_SERVERS: kafka:9092
  STREAMSGD_TOPIC: deliveries
  STREAMSGD_TARGET: minutes
  STREAMSGD_LOG_FORMAT: json
