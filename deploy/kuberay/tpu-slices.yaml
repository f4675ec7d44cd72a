# A prefill group and a decode group, each a v6e-16 slice of four hosts, on GKE with KubeRay's TPU webhook.
# `kvbaton serve` runs on the head, and Ray places the ranks.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: kvbaton-tpu}
spec:
  entrypoint: kvbaton serve Qwen/Qwen3-32B --host 0.0.0.0 --ray-address auto --device xla --tp 16 --max-model-len 16384
  submissionMode: HTTPMode
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {kvbaton/mesh: tpu}
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: head
              image: kvbaton:tpu
              env:
                - name: KVBATON_API_KEY
                  valueFrom: {secretKeyRef: {name: kvbaton, key: api-key}}
                - name: KVBATON_ADMIN_KEY
                  valueFrom: {secretKeyRef: {name: kvbaton, key: admin-key, optional: true}}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: kvbaton, key: hf-token, optional: true}}
              resources:
                limits: {cpu: "8", memory: 16Gi, ephemeral-storage: 80Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    workerGroupSpecs:
      - groupName: slices
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        numOfHosts: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {kvbaton/mesh: tpu}
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
              cloud.google.com/gke-tpu-topology: 4x4
            containers:
              - name: worker
                image: kvbaton:tpu
                env:
                  - name: HF_TOKEN
                    valueFrom: {secretKeyRef: {name: kvbaton, key: hf-token, optional: true}}
                resources:
                  limits: {google.com/tpu: 4, cpu: "24", memory: 160Gi, ephemeral-storage: 80Gi}
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata: {name: kvbaton-tpu}
spec:
  selector: {kvbaton/mesh: tpu, ray.io/node-type: head}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
---
# Anyone who can reach Ray's own ports can run code on the cluster, so access to them is restricted.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvbaton-tpu}
spec:
  podSelector:
    matchLabels: {kvbaton/mesh: tpu}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {kvbaton/mesh: tpu}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system} # KubeRay's operator
    - ports: [{port: 8000}, {port: 50051}]
