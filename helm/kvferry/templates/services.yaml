{{- /*
KubeRay's own Service also sends clients to the engines' pods, where a stream would die with the proxy that carries it.
These lead to the front end alone.
*/ -}}
{{- range $protocol, $service := .Values.services }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $protocol }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kvferry.labels" $ | nindent 4 }}
  {{- with $service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "kvferry.frontendSelector" $ | nindent 4 }}
  ports:
    - name: {{ $protocol }}
      port: {{ int $service.port }}
      targetPort: {{ ternary "serve" "serve-grpc" (eq $protocol "http") }}
      appProtocol: {{ ternary "http" "kubernetes.io/h2c" (eq $protocol "http") }}
{{- end }}
