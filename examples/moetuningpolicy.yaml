# Tunes every vLLM and SGLang server in the cluster, and restarts each once, a pod at a time.
apiVersion: moetune.dev/v1alpha1
kind: MoeTuningPolicy
metadata:
  name: all-servers
spec:
  mode: Serve
  template:
    rollout: {policy: OnChange, method: Evict}
