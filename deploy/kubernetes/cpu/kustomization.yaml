# The whole mesh, on CPUs. It needs the secret `kvbaton`: docs/deploying.md has the commands.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: kvbaton}
    includeSelectors: true
resources: [router.yaml, pools.yaml, redis.yaml, network-policies.yaml]
patches:
  - path: each-pod.yaml
    target: {kind: Deployment}
  - path: each-group.yaml
    target: {kind: Deployment, name: kvbaton-(prefill|decode)}
configMapGenerator:
  - name: kvbaton
    literals:
      - KVBATON_HOST=0.0.0.0
      - KVBATON_GRPC_PORT=50051
      - KVBATON_METRICS_PORT=9100
      - KVBATON_TTFT_TARGET=2
      - KVBATON_TPOT_TARGET=0.05
  # Two ConfigMaps, so that changing the groups' weights does not restart the routers.
  - name: kvbaton-router
    literals: [KVBATON_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct]
  - name: kvbaton-groups
    literals: [KVBATON_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct]
