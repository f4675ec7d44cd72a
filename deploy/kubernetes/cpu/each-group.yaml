apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  # Gives the routers time to connect to a new group, or to reject it, before an old group is drained.
  minReadySeconds: 20
  progressDeadlineSeconds: 3600
  template:
    spec:
      terminationGracePeriodSeconds: 930 # SIGTERM drains a group, within --drain-timeout
      volumes:
        - {name: scratch, emptyDir: {}}
      containers:
        - name: group
          image: kvbaton:cpu
          envFrom:
            - configMapRef: {name: kvbaton}
            - configMapRef: {name: kvbaton-groups}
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
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9100}
          # The port opens once the weights are loaded.
          startupProbe: {grpc: {port: 50051, service: live}, periodSeconds: 5, failureThreshold: 720}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 2}
          livenessProbe: {grpc: {port: 50051, service: live}, periodSeconds: 5, timeoutSeconds: 3}
          resources:
            limits: {cpu: "4", memory: 8Gi} # a group sizes its threads and its KV pool from these
          volumeMounts:
            - {name: scratch, mountPath: /home/kvbaton, subPath: home}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
