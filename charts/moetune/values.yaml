# `make push REGISTRY=...` builds and pushes the three images.
operator:
  image:
    repository: moetune-operator
    tag: "" # default: the chart's appVersion
    pullPolicy: IfNotPresent
  resources:
    requests: {cpu: 50m, memory: 160Mi}
    limits: {memory: 512Mi}
  # More variables, such as HTTPS_PROXY for the bucket.
  env: []
  # Such as a private CA for the bucket, which AWS_CA_BUNDLE then names.
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  serviceAccount:
    # For a workload identity, such as eks.amazonaws.com/role-arn.
    annotations: {}

# Serve only these namespaces, with rights in no other. The default is all.
watchNamespaces: []

# json or text.
logFormat: json

# Lets OpenShift choose the user of the tuner's pods, in place of the default 2000. `helm install`
# detects OpenShift by itself, so this is only needed with `helm template`.
openShift: false

sharing:
  # Jobs for these images that set nothing in spec.pod are tuned in the release's namespace, and
  # share their runs across namespaces. Such as vllm/vllm-openai, or registry.example.com/ml/*:v0.*
  trustedImages: []

# GPU types to tune on even while they have no node, as spec.devices has them. Such as
# {name: b200, nodeSelector: {cloud.google.com/gke-accelerator: nvidia-b200}}
gpuTypes: []

# With a mode, the controller keeps a MoeTuningPolicy named default, which has this spec.
policy:
  # Survey lists the servers. Tune also measures them. Serve also gives new pods their files.
  mode: ""
  namespaceSelector: {}
  podSelector: {}
  # Such as {apply: {backend: true}, rollout: {policy: OnChange, method: Evict}}
  template: {}

# Lets jobs set apply.kernels, which brings moetune's plugin, and so its code, into their servers.
allowKernels: false
# The same, but for the decode kernel alone.
allowDecodeKernel: false

rollout:
  # Off takes away the rights to patch workloads and evict pods, and with them OnChange.
  enabled: true
  # The most workloads that restart at once, in the whole cluster.
  maxConcurrent: 3

# Each of these needs the Prometheus Operator, or Grafana's sidecar for dashboards.
monitoring:
  podMonitor:
    enabled: false
    # Those that your Prometheus selects by, such as release: kube-prometheus-stack.
    labels: {}
  alerts:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

servers:
  # Read the start of each server's log, to confirm that it loaded its file. Off takes away the
  # right to read logs.
  readLogs: true

# How pods reach the Hugging Face hub, unless a job says otherwise. Every tenant can read these.
hub:
  endpoint: ""
  proxy: ""
  # More certificate authorities to trust, in PEM.
  caBundle: ""

webhook:
  enabled: true
  certificate:
    # operator: the controller makes and renews it. certManager: cert-manager does.
    # secret: you do, in the TLS Secret `secretName`, signed by `caBundle` (PEM).
    source: operator
    # For certManager. The default is a self-signed Issuer.
    issuerRef: {}
    secretName: ""
    caBundle: ""
  replicas: 2
  # After this long, a pod starts without its files.
  timeoutSeconds: 3
  # Also admit pods that ask for a GPU and have no label, so that a job can select them.
  unlabelledGpuPods: true
  # Limits the webhook to some namespaces.
  namespaceSelector: {}
  resources:
    requests: {cpu: 20m, memory: 96Mi}
    limits: {memory: 256Mi}
  nodeSelector: {}
  tolerations: []

# The pods that plan and tune, in each job's namespace or, if shared, the release's.
tuner:
  image:
    repository: moetune-tuner
    tag: ""
    pullPolicy: IfNotPresent
  # The image that brings the plugin into servers, with the same pullPolicy and secrets. The default
  # is moetune-plugin, in the same place and with the same tag.
  pluginImage: ""
  # Looked up in the pod's namespace.
  imagePullSecrets: []
  # The most GPUs that tune at once, in the whole cluster.
  maxGpus: 4
  # A pod that cannot start for this long is deleted, if another one is waiting for GPUs.
  patienceSeconds: 300
  # A pod that runs for this long is ended. The next goes on from its checkpoint.
  deadlineSeconds: 14400
  priorityClass:
    # Off, with a name, uses a class of your own. Off with no name sets none.
    create: true
    name: ""
    # Below every ordinary pod. Below -10, Cluster Autoscaler would add no node for it.
    value: -5
  # On every Job and its pods, such as kueue.x-k8s.io/queue-name.
  labels: {}
  # For GPU pods, beside a job's own.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: sku, value: gpu, effect: NoSchedule}
  # For GPU pods, unless a job sets its own. One kernel is compiled on each CPU up to the limit.
  resources:
    requests: {cpu: "4", memory: 8Gi}
    limits: {cpu: "16", memory: 24Gi}
  # 2000 is the unprivileged user of vLLM's image. Any number works.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 2000
    seccompProfile: {type: RuntimeDefault}

# Where every run is kept. With no bucket, results are kept in ConfigMaps only.
s3:
  bucket: ""
  prefix: ""
  # For MinIO and other stores that are not AWS.
  endpoint: ""
  region: ""
  # A Secret in the release's namespace with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  # Leave it empty to use a workload identity.
  existingSecret: ""

# For the operator and the webhook.
imagePullSecrets: []
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

crds:
  install: true

trials:
  # Not for production. Pods use no GPU and replay the recordings in the ConfigMap of this name, in
  # the job's namespace, whose keys start with the device's name and a dot.
  replayConfigMap: ""
