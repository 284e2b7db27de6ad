# One model on two machines with four GPUs each. See docs/tensor-parallelism.md.
# The volume `models` holds a repository that was stamped with:
#   python build.py CHECKPOINT --name large --bundle --tensor-parallel 8 --local-ranks 4 \
#     --rank-address triton-lm-0.triton-lm-ranks:29500 --join-timeout 1800
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: triton-lm
spec:
  serviceName: triton-lm-ranks
  replicas: 2
  podManagementPolicy: Parallel # the first is not ready until the second has joined
  selector:
    matchLabels: {app: triton-lm-ranks}
  template:
    metadata:
      labels: {app: triton-lm-ranks}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: triton-lm
          image: triton-lm:0.1.0 # build the Dockerfile and push it to your registry
          command: [sh, -c]
          args:
            - |
              if [ "$(hostname)" = triton-lm-0 ]; then
                exec triton-lm serve --model-repository /models --host 0.0.0.0 --openai-port 8080
              fi
              exec triton-lm join /models/large --ranks 4,5,6,7
          resources:
            limits: {memory: 256Gi, nvidia.com/gpu: "4"}
          startupProbe: &health # `join` exits by itself when the model fails, so it needs no probe
            exec:
              command: [sh, -c, '[ "$(hostname)" != triton-lm-0 ] || triton-lm health']
            periodSeconds: 20
            timeoutSeconds: 20
            failureThreshold: 180
          readinessProbe:
            <<: *health
            failureThreshold: 1
          livenessProbe:
            <<: *health
            failureThreshold: 2
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: triton-lm-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the ranks look each other up while the model loads
  selector: {app: triton-lm-ranks}
---
apiVersion: v1
kind: Service
metadata:
  name: triton-lm
spec:
  selector: {statefulset.kubernetes.io/pod-name: triton-lm-0}
  ports:
    - {name: openai, port: 8080}
---
# The ranks' traffic has no authentication, so other pods may reach only the gateway.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton-lm-ranks
spec:
  podSelector:
    matchLabels: {app: triton-lm-ranks}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: triton-lm-ranks}
    - ports:
        - {port: 8080}
