# Sends a Gateway's requests to the InferencePool that values.yaml makes. See docs/containers.md.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: triton-lm
spec:
  parentRefs:
    - name: inference-gateway # your Gateway
  rules:
    - matches: # everything but the metrics, which must stay inside the cluster
        - path: {type: PathPrefix, value: /v1}
        - path: {type: Exact, value: /v2/rerank}
        - path: {type: Exact, value: /classify}
        - path: {type: Exact, value: /infill}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: triton-lm}
      timeouts: {request: 0s} # none, since a stream may last for minutes. On GKE, leave it out
