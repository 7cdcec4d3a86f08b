apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvferry.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- range $key, $value := pick (.Values.frontend.pod | default dict) "nodeSelector" "tolerations" }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  securityContext:
    {{- toYaml .Values.podSecurityContext | nindent 4 }}
  containers:
    - name: request
      image: {{ include "kvferry.image" (list . .Values.image) }}
      imagePullPolicy: {{ .Values.imagePullPolicy }}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 256Mi}
      command: [python, -c, {{ .Files.Get "files/request.py" | toJson }}]
      args:
        - {{ .Release.Name }}-http:{{ int .Values.services.http.port }}
        - {{ .Release.Name }}-grpc:{{ int .Values.services.grpc.port }}
      {{- if .Values.secrets.apiKey.name }}
      env:
        - name: KVFERRY_API_KEY
          {{- include "kvferry.fromSecret" .Values.secrets.apiKey | nindent 10 }}
      {{- end }}
