{{- $name := include "moetune.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "moetune.labels" (list . "controller") | nindent 4 }}
  annotations: {{ .Values.operator.serviceAccount.annotations | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "moetune.labels" (list . "controller") | nindent 4 }}
rules:
  - apiGroups: [moetune.dev]
    resources: [moetuningjobs]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [moetune.dev]
    resources: [moetuningjobs/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- if or .Values.rollout.enabled .Values.allowKernels .Values.allowDecodeKernel }}
  # Pods are created only as a dry run, and deleted only if they serve nobody.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, create, delete]
  {{- end }}
  {{- if .Values.rollout.enabled }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
  # For a policy's namespaceSelector.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [{{ if .Values.watchNamespaces }}get{{ else }}list{{ end }}]
  {{- if .Values.servers.readLogs }}
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  {{- end }}
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [create]
  - apiGroups: [apps, leaderworkerset.x-k8s.io]
    resources: [deployments, statefulsets, daemonsets, leaderworkersets]
    verbs: [get, list, watch{{ if .Values.rollout.enabled }}, patch{{ end }}]
  # To let each pod write its own report. Without `bind` or `escalate`, no more can be granted
  # than is listed here.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [create]
{{- include "moetune.bindings" (list . "controller" $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-cluster
  labels: {{- include "moetune.labels" (list . "controller") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [moetune.dev]
    resources: [moetuningpolicies]
    verbs: [list, watch{{ if include "moetune.defaultPolicy" . | fromJson }}, create{{ end }}]
  - apiGroups: [moetune.dev]
    resources: [moetuningpolicies]
    resourceNames: [default]
    verbs: [update, delete]
  - apiGroups: [moetune.dev]
    resources: [moetuningpolicies/status]
    verbs: [update]
  {{- if not .Values.watchNamespaces }}
  # kopf notices a resource being installed or changed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  {{- end }}
  {{- with include "moetune.certificateFor" . }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ . }}]
    verbs: [get, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-cluster
  labels: {{- include "moetune.labels" (list . "controller") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-cluster}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
