# A GPU for each group.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
configMapGenerator:
  - name: kvbaton-router
    behavior: merge
    literals: [KVBATON_MODEL=Qwen/Qwen3-8B]
  - name: kvbaton-groups
    behavior: merge
    literals: [KVBATON_MODEL=Qwen/Qwen3-8B, KVBATON_DEVICE=cuda]
patches:
  - target: {kind: Deployment, name: kvbaton-(prefill|decode)}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            volumes:
              - {name: shm, emptyDir: {medium: Memory}} # with TP, NCCL needs more than the default 64 MB
            containers:
              - name: group
                image: kvbaton:cuda
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                resources:
                  limits: {nvidia.com/gpu: 1, memory: 48Gi}
