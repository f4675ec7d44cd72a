# For the Prometheus operator. Add whatever label your Prometheus selects its monitors by.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: kvbaton}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvbaton}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
    - port: http
      interval: 15s
      relabelings:
        - {replacement: gateway, targetLabel: component}
