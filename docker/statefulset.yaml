# Shards on Kubernetes, each with a volume and an archive of its own. See docs/guides/docker.md.
apiVersion: v1
kind: Service
metadata:
  name: replaysvc
spec:
  # Headless: each shard has its own name, since clients choose among them themselves.
  clusterIP: None
  # A shard's name must resolve while it restarts, or clients would cache its absence.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: replaysvc
  ports:
    - name: http
      port: 8765
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replaysvc
spec:
  serviceName: replaysvc
  replicas: 4
  # A shard starts without the others, so one's restore need not hold up the next.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: replaysvc
  template:
    metadata:
      labels:
        app.kubernetes.io/name: replaysvc
    spec:
      automountServiceAccountToken: false
      # The Service would otherwise add variables that start with REPLAYSVC_.
      enableServiceLinks: false
      # Longer than --archive-stop-seconds.
      terminationGracePeriodSeconds: 130
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: replaysvc
      containers:
        - name: server
          # The Dockerfile's server target, in a registry of yours.
          image: registry.example.com/replaysvc-server:0.1.0
          args:
            - serve
            - --store=/data
            - --host=0.0.0.0
            - --archive=$(ARCHIVE)/$(POD_NAME)
            - --archive-stop-seconds=120
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: ARCHIVE
              valueFrom:
                secretKeyRef:
                  name: replaysvc
                  key: archive
            - name: REPLAYSVC_TOKEN
              valueFrom:
                secretKeyRef:
                  name: replaysvc
                  key: token
          envFrom:
            # The AWS_ variables. With a role for the pod, there may be none.
            - secretRef:
                name: replaysvc-s3
                optional: true
          ports:
            - name: http
              containerPort: 8765
          # The port opens after a restore. This allows it two hours, and a longer one goes on
          # where it was when the container is restarted.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3600
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: store
              mountPath: /data
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 50Gi
