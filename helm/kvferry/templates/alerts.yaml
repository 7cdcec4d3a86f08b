{{- if (.Values.monitoring.alerts).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "kvferry.labels" . | fromYaml) (.Values.monitoring.alerts.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- /* The Prometheus operator names a PodMonitor's job NAMESPACE/NAME. */}}
  {{- $job := printf "job=\"%s/%s\"" .Release.Namespace .Release.Name }}
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"kvferry\"" $job | fromYaml | toYaml | nindent 2 }}
{{- end }}
