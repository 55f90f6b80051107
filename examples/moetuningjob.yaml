# Tunes the server of deployment.yaml, on every GPU type that its pods can land on.
apiVersion: moetune.dev/v1alpha1
kind: MoeTuningJob
metadata:
  name: qwen3
spec:
  workloadRef: {kind: Deployment, name: qwen3}
  # To have the server restarted when its files change:
  # rollout: {policy: OnChange}
