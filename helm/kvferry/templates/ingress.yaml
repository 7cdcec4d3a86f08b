{{- /* One for each protocol, since controllers take a back end's protocol from the Ingress's annotations. */ -}}
{{- range $protocol, $ingress := .Values.ingress }}
{{- if $ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name }}-{{ $protocol }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kvferry.labels" $ | nindent 4 }}
  {{- with $ingress.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $.Release.Name }}-{{ $protocol }}
                port: {name: {{ $protocol }}}
{{- end }}
{{- end }}
