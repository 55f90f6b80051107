{{- define "moetune.name" -}}
{{- ternary .Release.Name (printf "%s-moetune" .Release.Name) (contains "moetune" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{/* These two take a list: the root context and a component's name. */}}
{{- define "moetune.selector" -}}
app.kubernetes.io/name: moetune
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "moetune.labels" -}}
{{ include "moetune.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* Takes a list: the root context and an image's values. */}}
{{- define "moetune.image" -}}
{{ (last .).repository }}:{{ (last .).tag | default (first .).Chart.AppVersion }}
{{- end -}}

{{/* Unless it is set, it lies beside the tuner's image, under the same tag. */}}
{{- define "moetune.pluginImage" -}}
{{- $tuner := include "moetune.image" (list . .Values.tuner.image) | splitList "@" | first -}}
{{ .Values.tuner.pluginImage | default (regexReplaceAll "[^/:]+(:[^/:]+)$" $tuner "moetune-plugin${1}") }}
{{- end -}}

{{- define "moetune.priorityClass" -}}
{{- $class := .Values.tuner.priorityClass -}}
{{- $class.name | default (ternary (printf "%s-tuner" (include "moetune.name" .)) "" $class.create) -}}
{{- end -}}

{{/* As JSON, and empty for all. Shared runs are made in the release's own. */}}
{{- define "moetune.namespaces" -}}
{{- $names := .Values.watchNamespaces | default list -}}
{{- if and $names .Values.sharing.trustedImages }}{{ $names = append $names .Release.Namespace }}{{ end -}}
{{- $names | uniq | toJson -}}
{{- end -}}

{{/* The webhook's name if the controller keeps its certificate, else empty. */}}
{{- define "moetune.certificateFor" -}}
{{- if and .Values.webhook.enabled (eq .Values.webhook.certificate.source "operator") -}}
{{ include "moetune.name" . }}-webhook
{{- end -}}
{{- end -}}

{{/* Binds a ClusterRole where jobs are served. Takes a list: the root context, the component, and
the name of both role and account. */}}
{{- define "moetune.bindings" -}}
{{- $root := first . }}{{ $component := index . 1 }}{{ $name := last . }}
{{- range include "moetune.namespaces" $root | fromJsonArray | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ ternary "RoleBinding" "ClusterRoleBinding" (ne . "") }}
metadata:
  name: {{ $name }}
  {{- with . }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "moetune.labels" (list $root $component) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end -}}

{{/* OpenShift gives each namespace its own range of users, and refuses a pod with any other. */}}
{{- define "moetune.tunerSecurityContext" -}}
{{- $context := .Values.tuner.podSecurityContext | default dict -}}
{{- $openShift := or .Values.openShift (.Capabilities.APIVersions.Has "security.openshift.io/v1") -}}
{{- if and $openShift (eq (int $context.runAsUser) 2000) }}{{ $context = omit $context "runAsUser" }}{{ end -}}
{{- $context | toJson -}}
{{- end -}}

{{/* The spec of the chart's own policy as JSON, which is empty if there is none. */}}
{{- define "moetune.defaultPolicy" -}}
{{- ternary .Values.policy dict (not (empty .Values.policy.mode)) | toJson -}}
{{- end -}}

{{- define "moetune.settings" -}}
{{- $tuner := .Values.tuner -}}
{{- dict
  "namespace" .Release.Namespace
  "watchNamespaces" (include "moetune.namespaces" . | fromJsonArray)
  "logFormat" .Values.logFormat
  "trustedImages" (.Values.sharing.trustedImages | default list)
  "gpuTypes" (.Values.gpuTypes | default list)
  "mayRestart" .Values.rollout.enabled
  "maxRestarts" .Values.rollout.maxConcurrent
  "defaultPolicy" (include "moetune.defaultPolicy" . | fromJson | default nil)
  "readLogs" .Values.servers.readLogs
  "allowKernels" .Values.allowKernels
  "allowDecodeKernel" .Values.allowDecodeKernel
  "hub" .Values.hub
  "certificateFor" (include "moetune.certificateFor" .)
  "leaseName" (include "moetune.name" .)
  "maxGpus" $tuner.maxGpus
  "patienceSeconds" $tuner.patienceSeconds
  "tunerDeadlineSeconds" $tuner.deadlineSeconds
  "tunerPriorityClass" (include "moetune.priorityClass" .)
  "tunerLabels" ($tuner.labels | default dict)
  "tunerTolerations" ($tuner.tolerations | default list)
  "tunerImage" (include "moetune.image" (list . $tuner.image))
  "pluginImage" (include "moetune.pluginImage" .)
  "tunerPullPolicy" $tuner.image.pullPolicy
  "tunerPullSecrets" $tuner.imagePullSecrets
  "tunerResources" ($tuner.resources | default dict)
  "tunerSecurityContext" (include "moetune.tunerSecurityContext" . | fromJson)
  "s3" (omit .Values.s3 "existingSecret")
  "replayConfigMap" .Values.trials.replayConfigMap
  | toJson | replace "$" "\\u0024" -}}
{{- end -}}

{{- define "moetune.scrape" -}}
{"prometheus.io/scrape": "true", "prometheus.io/port": "9090"}
{{- end -}}

{{/* What the two pods have in common. Takes a list: the root context and the component's values. */}}
{{- define "moetune.pod" -}}
securityContext: {{ (first .).Values.podSecurityContext | toJson }}
imagePullSecrets: {{ (first .).Values.imagePullSecrets | toJson }}
nodeSelector: {{ (last .).nodeSelector | toJson }}
tolerations: {{ (last .).tolerations | toJson }}
enableServiceLinks: false
{{- end -}}

{{- define "moetune.container" -}}
{{- $image := (first .).Values.operator.image -}}
image: {{ include "moetune.image" (list (first .) $image) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ (last .).resources | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
startupProbe:
  httpGet: {path: /healthz, port: 8080}
  periodSeconds: 2
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, port: 8080}
  periodSeconds: 20
  timeoutSeconds: 5
{{- end -}}
