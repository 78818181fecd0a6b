apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamsgd-learner
spec:
  replicas: 2 # those beyond the topic's partitions stand by
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: streamsgd
      app.kubernetes.io/component: learner
  template:
    metadata:
      labels: *labels
    spec:
      # Or a Service named streamsgd would set STREAMSGD_PORT, which is read as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: learner
          image: streamsgd:0.1.0
          args: [learn, --metrics-host, 0.0.0.0, --metrics-port, "9100"]
          envFrom:
            - configMapRef: {name: streamsgd}
          ports:
            - {name: metrics, containerPort: 9100}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          # The root filesystem stays writable: Numba adds to the cache that the image has warmed.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
