{{- $controller := include "moetune.name" . }}
{{- $name := printf "%s-webhook" $controller }}
{{- $certificate := .Values.webhook.certificate }}
{{- if include "moetune.certificateFor" . }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $controller }}-certificate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "controller") | nindent 4 }}
rules:
  # Kubernetes cannot limit `create` to a name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $controller }}-certificate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "controller") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $controller }}-certificate}
subjects:
  - {kind: ServiceAccount, name: {{ $controller }}, namespace: {{ .Release.Namespace | quote }}}
{{- else if and .Values.webhook.enabled (eq $certificate.source "certManager") }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "webhook") | nindent 4 }}
spec:
  secretName: {{ $name }}
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {{ $certificate.issuerRef | default (dict "kind" "Issuer" "name" $name) | toJson }}
{{- if not $certificate.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "webhook") | nindent 4 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
