# Set the image, the model and the resources. Then:
#   kubectl create secret generic selfright --from-literal=api-key=KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: selfright
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 1900  # as long as the start-up probe waits
  selector:
    matchLabels: {app.kubernetes.io/name: selfright}
  template:
    metadata:
      labels: {app.kubernetes.io/name: selfright}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # The pause before SIGTERM, then --shutdown-timeout, then time to say goodbye.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: selfright
          image: selfright:latest
          imagePullPolicy: IfNotPresent
          args: [HuggingFaceTB/SmolLM2-360M-Instruct, --port, "8000", --shutdown-timeout, "25"]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: selfright, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # Threads and the cache are fitted to these limits.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900  # half an hour, for a download
          # Not /ready: that fails while a worker is replaced, and the open streams are being saved.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # After SIGTERM new work gets 503, so load balancers first need time to drop the pod.
            preStop:
              exec:
                command: [sleep, "5"]
          # A failed start ends with its cause, which `kubectl describe pod` then shows.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: selfright
spec:
  selector: {app.kubernetes.io/name: selfright}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: selfright
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: selfright}
