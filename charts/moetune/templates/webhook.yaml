{{- if .Values.webhook.enabled }}
{{- $name := printf "%s-webhook" (include "moetune.name" .) }}
{{- /* One file, since all of these need the same certificate. An upgrade keeps it. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $ca := genCA "moetune" 3650 }}
{{- $cert := genSignedCert "moetune-webhook" nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" ($ca.Cert | b64enc) "tls.crt" ($cert.Cert | b64enc) "tls.key" ($cert.Key | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "webhook") | nindent 4 }}
type: kubernetes.io/tls
data: {{ $tls | toJson }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "moetune.labels" (list . "webhook") | nindent 4 }}
webhooks:
  - name: pods.moetune.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A server without our files is a little slower. One that cannot start is down.
    failurePolicy: Ignore
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    # A later webhook may change the image, say to a mirror's that the job lists as an alias.
    reinvocationPolicy: IfNeeded
    namespaceSelector: {{ .Values.webhook.namespaceSelector | toJson }}
    objectSelector:
      matchExpressions:
        - {key: moetune.dev/job, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    clientConfig:
      caBundle: {{ get $tls "ca.crt" }}
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /pods}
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
      annotations:
        checksum/certificate: {{ get $tls "tls.crt" | sha256sum }}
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
          ports:
            - {name: https, containerPort: 9443}
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 5
          volumeMounts:
            - {name: tls, mountPath: /etc/moetune/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ $name }}}
{{- end }}
