# Each pod is one group. The routers compute the wanted number of groups, and the HPAs apply it.
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvbaton-prefill}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
    spec:
      containers:
        - {name: group, args: [prefill]}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: kvbaton-prefill}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kvbaton-prefill}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: {name: kvbaton_wanted_groups, selector: {matchLabels: {role: prefill}}}
        target: {type: AverageValue, averageValue: "1"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kvbaton-decode}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
    spec:
      containers:
        - {name: group, args: [decode]}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: kvbaton-decode}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kvbaton-decode}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: {name: kvbaton_wanted_groups, selector: {matchLabels: {role: decode}}}
        target: {type: AverageValue, averageValue: "1"}
