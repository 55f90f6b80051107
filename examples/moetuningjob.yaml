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
    image: vllm/vllm-openai:v0.35.0 # the image that serves
  parallelism:
    - tensor: 4
