{{- if .Values.tuner.priorityClass.create }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "moetune.priorityClass" . | quote }}
  labels: {{- include "moetune.labels" (list . "tuner") | nindent 4 }}
description: Tuning yields its GPUs to any server, and takes none from anybody.
value: {{ .Values.tuner.priorityClass.value | int }}
preemptionPolicy: Never
{{- end }}
