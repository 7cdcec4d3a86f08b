{{/* Pods don't get app.kubernetes.io/name: KubeRay's Service for the head selects on its own value. */}}
{{- define "kvferry.selector" -}}
app.kubernetes.io/part-of: kvferry
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvferry.labels" -}}
{{ include "kvferry.selector" . }}
app.kubernetes.io/name: kvferry
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "kvferry.frontendSelector" -}}
{{ include "kvferry.selector" . }}
app.kubernetes.io/component: frontend
{{- end }}

{{/* Takes (list $ image). */}}
{{- define "kvferry.image" -}}
{{- list (trimSuffix "/" (first .).Values.imageRegistry) (last .) | compact | join "/" | quote -}}
{{- end }}

{{/* Takes a {name, key}. */}}
{{- define "kvferry.fromSecret" -}}
valueFrom:
  secretKeyRef: {name: {{ .name | quote }}, key: {{ .key | quote }}}
{{- end }}
