# One more replica behind graft.yaml's Service, with its own tag and control file.
# See docs/guide/deploy.md#kubernetes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: graft-canary-control
data:
  control.yaml: |
    nodes: auto
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graft-canary
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2700
  selector:
    matchLabels: {app: graft, track: canary}
  template:
    metadata:
      labels: {app: graft, track: canary}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: vllm
          image: registry.example.com/graft:canary
          args:
            - Qwen/Qwen3-8B
            - --drafter=z-lab/Qwen3-8B-DFlash-b16
            - --max-model-len=16384
            - --shutdown-timeout=300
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
              sleep: {seconds: 15}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: control, mountPath: /control, readOnly: true}
            - {name: cache, mountPath: /root/.cache, subPath: cache}
            - {name: cache, mountPath: /root/.triton, subPath: triton}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: control
          configMap: {name: graft-canary-control}
        - name: cache
          emptyDir: {sizeLimit: 100Gi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
