# Values for llm-d's chart llm-d-router-gateway, which makes the endpoint picker and an
# InferencePool of the replicas in ../kubernetes.yaml. See docs/containers.md.
router:
  modelServers:
    matchLabels: {app: triton-lm}
    targetPorts:
      - number: 8080 # the picker scrapes the port that gets the requests
  epp:
    image: {tag: v0.10.0}
    flags:
      refresh-metrics-interval: 100ms # each scrape is one call to every engine
    pluginsConfigFile: triton-lm.yaml
    pluginsCustomConfig:
      triton-lm.yaml: |
        apiVersion: llm-d.ai/v1alpha1
        kind: EndpointPickerConfig
        plugins:
          - type: metrics-data-source
            parameters: {path: /metrics/routing}
          - type: core-metrics-extractor
            parameters:
              defaultEngine: triton-lm
              engineConfigs:
                - name: triton-lm
                  queuedRequestsSpec: triton_lm_routing_waiting
                  runningRequestsSpec: triton_lm_routing_running
                  kvUsageSpec: triton_lm_routing_cache_usage
                  cacheInfoSpec: triton_lm_routing_cache_info
                  loraSpec: triton_lm_routing_lora_info
          - type: queue-scorer
          - type: kv-cache-utilization-scorer
          - type: prefix-cache-scorer
          - type: lora-affinity-scorer
          - type: openai-parser
          - type: anthropic-parser
          - type: passthrough-parser # last, for the routes that the others do not know
        requestHandler:
          parsers:
            - pluginRef: openai-parser
            - pluginRef: anthropic-parser
            - pluginRef: passthrough-parser
        schedulingProfiles:
          - name: default
            plugins:
              - {pluginRef: queue-scorer, weight: 2}
              - {pluginRef: kv-cache-utilization-scorer, weight: 2}
              - {pluginRef: prefix-cache-scorer, weight: 3}
              - {pluginRef: lora-affinity-scorer, weight: 1}
