apiVersion: v1
kind: ServiceAccount
metadata:
  name: triton
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: triton}
  template:
    metadata:
      labels: {app: triton, sidecar.istio.io/inject: "false"}
    spec:
      serviceAccountName: triton
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: triton}
      containers:
        - name: triton
          image: vlops
          workingDir: /tmp
          # An empty project around environments.yaml. It will not start without VLOPS_ADMIN_KEY.
          command: [sh, -c, "mkdir -p .dvc && touch params.yaml && exec vlops serve --env prod"]
          envFrom:
            - secretRef: {name: triton}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: triton-metrics, containerPort: 8002}
            - {name: vlops-metrics, containerPort: 8003}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Time for the Service to stop sending requests.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 2, memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: settings, mountPath: /tmp/environments.yaml, subPath: environments.yaml}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: settings, configMap: {name: triton}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: triton}
