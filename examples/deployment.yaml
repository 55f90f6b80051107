# An ordinary vLLM server. moetuningjob.yaml tunes it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3
spec:
  replicas: 1
  selector:
    matchLabels: {app: qwen3}
  template:
    metadata:
      labels:
        app: qwen3
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args: [Qwen/Qwen3-30B-A3B-FP8, --tensor-parallel-size=4]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
