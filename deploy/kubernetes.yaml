# Replicas that share nothing, one GPU each. See docs/containers.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-lm
spec:
  progressDeadlineSeconds: 2400 # longer than the startup probe allows
  selector:
    matchLabels: {app: triton-lm}
  template:
    metadata:
      labels: {app: triton-lm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      terminationGracePeriodSeconds: 150
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: triton-lm
          image: triton-lm:0.1.0 # build the Dockerfile and push it to your registry
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --
            - --exit-timeout-secs=120
            - --metrics-address=0.0.0.0 # for Prometheus, even with a key
          envFrom:
            - secretRef: {name: triton-lm, optional: true} # HF_TOKEN, TRITON_LM_API_KEY
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: openai, containerPort: 8080}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          startupProbe: # 30 minutes to download and load
            httpGet: {path: /health, port: openai}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 180
          readinessProbe: # the gateway asks Triton and every engine
            httpGet: {path: /health, port: openai}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # Triton, its models and the gateway
            exec:
              command: [triton-lm, health]
            periodSeconds: 20
            timeoutSeconds: 20
          lifecycle:
            preStop: # Triton refuses new requests once it drains, so leave the Service first
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: triton-lm
spec:
  type: ClusterIP # Triton's ports have no authentication. With a key, only the gateway answers
  selector: {app: triton-lm}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
    - {name: openai, port: 8080}
---
# For clients that build on stored responses, which only the replica that wrote them has.
apiVersion: v1
kind: Service
metadata:
  name: triton-lm-sticky
spec:
  selector: {app: triton-lm}
  sessionAffinity: ClientIP
  ports:
    - {name: openai, port: 8080}
---
# Needs the metric in the custom metrics API, for example through prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton-lm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton-lm}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: triton_lm_requests_waiting}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900} # an empty queue does not mean an idle GPU
