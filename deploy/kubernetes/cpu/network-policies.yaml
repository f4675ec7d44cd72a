apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvbaton-mesh}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kvbaton}
  policyTypes: [Ingress]
  ingress:
    # All ports are open within the mesh, since ranks and KV transfers use ephemeral ports.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvbaton}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9100}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvbaton-clients}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: router}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
