# The fields of Qwen3-30B-A3B's config.json that moetune reads.
apiVersion: v1
kind: ConfigMap
metadata:
  name: qwen3-30b-a3b
data:
  config.json: |
    {"model_type": "qwen3_moe", "torch_dtype": "bfloat16", "hidden_size": 2048,
     "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
---
# A dense model, which has nothing to tune.
apiVersion: v1
kind: ConfigMap
metadata:
  name: llama-8b
data:
  config.json: |
    {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3
spec:
  replicas: 2
  selector:
    matchLabels: {app: qwen3}
  template:
    metadata:
      labels: {app: qwen3}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args: [/model, --moe-backend=triton]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: model, mountPath: /model}
      volumes:
        - name: model
          configMap: {name: qwen3-30b-a3b}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-deepep
spec:
  replicas: 1
  selector:
    matchLabels: {app: qwen3-deepep}
  template:
    metadata:
      labels: {app: qwen3-deepep}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args: [/model, --enable-expert-parallel, --all2all-backend=deepep_low_latency]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: model, mountPath: /model}
      volumes:
        - name: model
          configMap: {name: qwen3-30b-a3b}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama
spec:
  replicas: 1
  selector:
    matchLabels: {app: llama}
  template:
    metadata:
      labels: {app: llama}
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          args: [/model]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: model, mountPath: /model}
      volumes:
        - name: model
          configMap: {name: llama-8b}
