# One server on two GPUs, from the image of packaging/Dockerfile. Make its key first:
#   kubectl create secret generic lockstep --from-literal=VLLM_API_KEY="$(openssl rand -hex 16)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
spec:
  selector:
    matchLabels: {app: lockstep}
  template:
    metadata:
      labels: {app: lockstep}
    spec:
      # The pause below, --shutdown-timeout, and the wait for the workers.
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: lockstep
          image: registry.example.com/lockstep:0.1.0
          args: [Qwen/Qwen3-8B, --tensor-parallel-size, "2"]
          env:
            - {name: HF_HOME, value: /cache}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: lockstep, key: VLLM_API_KEY}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 2}
          # Connections are refused until the model is downloaded and loaded. This allows an hour.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          # Not /health, which gives 503 while workers restart: to kill the pod then would lose its requests.
          # A server that cannot recover exits by itself.
          livenessProbe:
            tcpSocket: {port: http}
          # SIGTERM closes the port at once, so the Service needs a moment to stop sending to it.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # With a persistent volume instead, a new pod need not download the model again.
        - {name: cache, emptyDir: {}}
        # NCCL needs more than a container's usual 64 MiB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: {app: lockstep}
  ports:
    - {name: http, port: 8000, targetPort: http}
