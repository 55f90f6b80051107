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

{{- define "moetune.settings" -}}
{{- $tuner := .Values.tuner -}}
{{- dict
  "tunerImage" (include "moetune.image" (list . $tuner.image))
  "tunerPullPolicy" $tuner.image.pullPolicy
  "tunerPullSecrets" $tuner.imagePullSecrets
  "tunerResources" ($tuner.resources | default dict)
  "tunerSecurityContext" ($tuner.podSecurityContext | default dict)
  "s3" (omit .Values.s3 "existingSecret")
  "replayConfigMap" .Values.trials.replayConfigMap
  | toJson | replace "$" "\\u0024" -}}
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
