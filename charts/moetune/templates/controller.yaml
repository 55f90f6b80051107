{{- $name := include "moetune.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "controller") | nindent 4 }}
spec:
  # One is enough: Jobs and serving pods go on while there is none. A second waits for the Lease.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "moetune.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "moetune.labels" (list . "controller") | nindent 8 }}
        {{- with .Values.operator.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ merge (dict) .Values.operator.podAnnotations (include "moetune.scrape" . | fromJson) | toJson }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "moetune.pod" (list . .Values.operator) | nindent 6 }}
      volumes: {{ .Values.operator.volumes | toJson }}
      containers:
        - name: controller
          args: [controller]
          {{- include "moetune.container" (list . .Values.operator) | nindent 10 }}
          ports:
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /healthz, port: 8080}
          volumeMounts: {{ .Values.operator.volumeMounts | toJson }}
          env:
            - name: MOETUNE_SETTINGS
              value: {{ include "moetune.settings" . | quote }}
            {{- with .Values.operator.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with .Values.s3.existingSecret }}
          envFrom:
            - secretRef: {name: {{ . | quote }}}
          {{- end }}
