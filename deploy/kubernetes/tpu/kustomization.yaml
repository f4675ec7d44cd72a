# A TPU host of four chips for each group, on GKE. kuberay/ has groups that span hosts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
configMapGenerator:
  - name: kvbaton-router
    behavior: merge
    literals: [KVBATON_MODEL=Qwen/Qwen3-8B]
  - name: kvbaton-groups
    behavior: merge
    literals: [KVBATON_MODEL=Qwen/Qwen3-8B, KVBATON_DEVICE=xla, KVBATON_TP=4, KVBATON_MAX_MODEL_LEN=16384]
patches:
  - target: {kind: Deployment, name: kvbaton-(prefill|decode)}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
              cloud.google.com/gke-tpu-topology: 2x2
            containers:
              - name: group
                image: kvbaton:tpu
                resources:
                  limits: {google.com/tpu: 4, cpu: "24", memory: 160Gi}
