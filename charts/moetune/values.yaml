# No images are published yet. `make images REGISTRY=...` builds these two.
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
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  serviceAccount:
    # For a workload identity, such as eks.amazonaws.com/role-arn.
    annotations: {}

webhook:
  enabled: true
  replicas: 2
  # After this long, a pod starts without its files.
  timeoutSeconds: 3
  # Limits the webhook to some namespaces.
  namespaceSelector: {}
  resources:
    requests: {cpu: 20m, memory: 96Mi}
    limits: {memory: 256Mi}
  nodeSelector: {}
  tolerations: []

# The pods that plan and tune, in each job's namespace.
tuner:
  image:
    repository: moetune-tuner
    tag: ""
    pullPolicy: IfNotPresent
  # Looked up in the job's namespace.
  imagePullSecrets: []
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
