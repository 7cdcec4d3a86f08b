{{- /* Whoever reaches Ray's ports can run code. Policies add up: the first closes every pod, and each other opens one door. */ -}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-ray
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvferry.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvferry.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "kvferry.selector" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-api
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvferry.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvferry.frontendSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 9000}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvferry.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvferry.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8265}]
      from:
        {{- with .Values.networkPolicy.operator }}
        - podSelector:
            matchLabels: {{ toJson .podLabels }}
          {{- if .namespace }}
          namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .namespace }}}
          {{- else }}
          namespaceSelector: {}
          {{- end }}
        {{- end }}
{{- end }}
