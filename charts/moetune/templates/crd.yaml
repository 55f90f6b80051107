{{- /* A template, since Helm never upgrades what is in a chart's crds folder. */ -}}
{{- if .Values.crds.install }}
{{ .Files.Get "files/moetuningjobs.yaml" }}
---
{{ .Files.Get "files/moetuningpolicies.yaml" }}
{{- end }}
