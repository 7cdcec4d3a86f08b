{{- if .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "kvferry.labels" . | fromYaml) .Values.monitoring.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kvferry.frontendSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: {{ .Values.monitoring.podMonitor.interval | quote }}
      {{- if .Values.secrets.apiKey.name }}
      authorization:
        type: Bearer
        credentials: {{ toJson .Values.secrets.apiKey }}
      {{- end }}
{{- end }}
