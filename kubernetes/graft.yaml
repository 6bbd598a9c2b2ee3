# Two replicas with trees, on one GPU each. See docs/guide/deploy.md#kubernetes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: graft-control
data:
  # Settings that change with no restart: docs/reference/control.md.
  # The server refuses an empty file.
  control.yaml: |
    nodes: auto
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graft
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    # An old pod stops only once a new one is ready, so a rollout needs one spare GPU.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2700  # the image's pull, and then the startup probe
  selector:
    matchLabels: {app: graft, track: stable}
  template:
    metadata:
      labels: {app: graft, track: stable}
    spec:
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT, which stops vLLM
      terminationGracePeriodSeconds: 330  # the preStop hook, and then --shutdown-timeout
      containers:
        - name: vllm
          # make image TAG=trees EXPERIMENTS=tree, pushed to your registry.
          image: registry.example.com/graft:trees
          # The arguments of `graft serve`. No shell reads them, so JSON keeps its quotes.
          args:
            - Qwen/Qwen3-8B
            - --drafter=z-lab/Qwen3-8B-DFlash-b16
            # Without this, each replica would shorten the context to what its own start left free.
            - --max-model-len=16384
            - --shutdown-timeout=300  # seconds in which the running requests may finish
            - '--default-chat-template-kwargs={"enable_thinking": false}'
          env:
            - name: GRAFT_CONTROL
              value: /control/control.yaml
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: graft, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: graft, key: hf-token, optional: true}
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              nvidia.com/gpu: "1"
          # The first start downloads the weights and compiles, so it gets 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: 15}  # until the Service sends no more requests here
          terminationMessagePolicy: FallbackToLogsOnError  # `kubectl describe` shows a refusal
          volumeMounts:
            # The folder, since a file that is mounted with subPath never changes.
            - {name: control, mountPath: /control, readOnly: true}
            - {name: cache, mountPath: /root/.cache, subPath: cache}
            - {name: cache, mountPath: /root/.triton, subPath: triton}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: control
          configMap: {name: graft-control}
        - name: cache
          # Each new pod downloads and compiles. To spare that, mount a ReadWriteMany claim here.
          emptyDir: {sizeLimit: 100Gi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: graft
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: graft, track: stable}
---
apiVersion: v1
kind: Service
metadata:
  name: graft
spec:
  selector:
    app: graft
  ports:
    - name: http
      port: 8000
      targetPort: http
