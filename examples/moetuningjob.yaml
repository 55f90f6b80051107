# Tunes Qwen3-30B-A3B-FP8 on every GPU type in the cluster, for servers with four GPUs.
apiVersion: moetune.dev/v1alpha1
kind: MoeTuningJob
metadata:
  name: qwen3
spec:
  model:
    name: Qwen/Qwen3-30B-A3B-FP8
  engine:
    name: vllm
    image: vllm/vllm-openai:v0.36.0 # the image that serves
  # Or, in place of engine.image, follow the server, and restart it when its files change:
  # workloadRef: {kind: Deployment, name: qwen3}
  # rollout: {policy: OnChange}
  parallelism:
    - tensor: 4
