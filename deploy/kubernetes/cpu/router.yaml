apiVersion: apps/v1
kind: Deployment
metadata: {name: kvbaton-router}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/component: router}
    spec:
      # On SIGTERM the router exits, and the pod's gateway finishes its streams through another router.
      terminationGracePeriodSeconds: 930
      volumes:
        - {name: scratch, emptyDir: {}}
      containers:
        - name: router
          image: kvbaton:cpu
          args: [router]
          envFrom:
            - configMapRef: {name: kvbaton}
            - configMapRef: {name: kvbaton-router}
          env:
            - name: KVBATON_ADVERTISE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KVBATON_MESH_TOKEN
              valueFrom: {secretKeyRef: {name: kvbaton, key: mesh-token}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: kvbaton, key: redis-password}}
            - name: KVBATON_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@kvbaton-redis:6379
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: kvbaton, key: hf-token, optional: true}}
            - name: KVBATON_API_KEY
              valueFrom: {secretKeyRef: {name: kvbaton, key: api-key}}
            - name: KVBATON_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: kvbaton, key: admin-key, optional: true}}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9100}
          startupProbe: {grpc: {port: 50051, service: live}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50051, service: live}, periodSeconds: 5, timeoutSeconds: 3}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # until the Service stops sending it requests
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: scratch, mountPath: /home/kvbaton, subPath: home}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: gateway
          image: kvbaton:cpu
          args: [gateway, --address, "127.0.0.1:50051,kvbaton:50051"]
          envFrom:
            - configMapRef: {name: kvbaton}
          env:
            - name: KVBATON_API_KEY
              valueFrom: {secretKeyRef: {name: kvbaton, key: api-key}}
            - name: KVBATON_MESH_TOKEN # with it, the router does not log the gateway's requests a second time
              valueFrom: {secretKeyRef: {name: kvbaton, key: mesh-token}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /metrics, port: http}, initialDelaySeconds: 20, timeoutSeconds: 3}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata: {name: kvbaton}
spec:
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: kvbaton-router}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: router}
