apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamsgd-serve
spec:
  replicas: 2 # each follows the model by itself
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: streamsgd
      app.kubernetes.io/component: serve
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
        - name: serve
          image: streamsgd:0.1.0
          args: [serve, --host, 0.0.0.0, --port, "8000"]
          envFrom:
            - configMapRef: {name: streamsgd}
          env:
            - name: STREAMSGD_TOKEN
              valueFrom:
                secretKeyRef: {name: streamsgd, key: token}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          # The root filesystem stays writable: Numba adds to the cache that the image has warmed.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: streamsgd
spec:
  selector:
    app.kubernetes.io/name: streamsgd
    app.kubernetes.io/component: serve
  ports:
    - {name: http, port: 80, targetPort: http}
