{{- if .Values.webhook.enabled }}
{{- $name := printf "%s-webhook" (include "moetune.name" .) }}
{{- $certificate := .Values.webhook.certificate }}
{{- $secret := $name }}
{{- if eq $certificate.source "secret" }}
{{- $secret = required "webhook.certificate.secretName is needed" $certificate.secretName }}
{{- end }}
{{- $selector := deepCopy (.Values.webhook.namespaceSelector | default dict) }}
{{- with .Values.watchNamespaces }}
{{- $only := dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" . }}
{{- $_ := set $selector "matchExpressions" (append ($selector.matchExpressions | default list) $only) }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "moetune.labels" (list . "webhook") | nindent 4 }}
  {{- if eq $certificate.source "certManager" }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
  {{- end }}
webhooks:
  {{- range $labelled := ternary (list true false) (list true) .Values.webhook.unlabelledGpuPods }}
  - name: {{ ternary "pods" "gpu-pods" $labelled }}.moetune.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A server without our files is a little slower. One that cannot start is down.
    failurePolicy: Ignore
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    # A later webhook may change the image, say to a mirror's that the job lists as an alias.
    reinvocationPolicy: IfNeeded
    namespaceSelector: {{ $selector | toJson }}
    objectSelector:
      matchExpressions:
    {{- if $labelled }}
        - {key: moetune.dev/job, operator: Exists}
    {{- else }}
        - {key: moetune.dev/job, operator: DoesNotExist}
        - {key: moetune.dev/owner, operator: DoesNotExist}
    # A job may select these pods. The API server itself leaves out those that ask for no GPU.
    matchConditions:
      - name: asks-for-a-gpu
        expression: >-
          object.spec.containers.exists(c, has(c.resources) && (has(c.resources.claims) ||
          has(c.resources.limits) &&
          ('nvidia.com/gpu' in c.resources.limits || 'amd.com/gpu' in c.resources.limits)))
    {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    clientConfig:
      {{- if eq $certificate.source "secret" }}
      caBundle: {{ required "webhook.certificate.caBundle is needed" $certificate.caBundle | b64enc }}
      {{- end }}
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}, path: /pods}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "webhook") | nindent 4 }}
spec:
  selector: {{- include "moetune.selector" (list . "webhook") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: 9443}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "webhook") | nindent 4 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{- include "moetune.selector" (list . "webhook") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "moetune.labels" (list . "webhook") | nindent 8 }}
      annotations: {{ include "moetune.scrape" . }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "moetune.pod" (list . .Values.webhook) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "moetune.selector" (list . "webhook") | nindent 14 }}
      containers:
        - name: webhook
          args: [webhook]
          {{- include "moetune.container" (list . .Values.webhook) | nindent 10 }}
          env:
            - name: MOETUNE_SETTINGS
              value: {{ pick .Values "watchNamespaces" "logFormat" | toJson | quote }}
          ports:
            - {name: https, containerPort: 9443}
            - {name: metrics, containerPort: 9090}
          # The port opens only once the webhook knows all jobs.
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 2
          volumeMounts:
            - {name: tls, mountPath: /etc/moetune/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ $secret | quote }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "webhook") | nindent 4 }}
spec:
  # A drain moves servers too, and that is when they need the webhook.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "moetune.selector" (list . "webhook") | nindent 6 }}
{{- end }}
