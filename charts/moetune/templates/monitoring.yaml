{{- $name := include "moetune.name" . }}
{{- $ours := include "moetune.labels" (list . "monitoring") | fromYaml }}
{{- with .Values.monitoring.podMonitor }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ merge (dict) (.labels | default dict) $ours | toJson }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: moetune
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}{{ end }}
{{- with .Values.monitoring.alerts }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ merge (dict) (.labels | default dict) $ours | toJson }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}{{ end }}
{{- with .Values.monitoring.dashboard }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ merge (dict) (.labels | default dict) $ours | toJson }}
data:
  moetune.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}{{ end }}
