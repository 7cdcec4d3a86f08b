{{/* The Serve config. Every value that is not the chart's own is one of the application's args. */}}
{{- define "kvferry.serveConfig" -}}
{{- $args := omit .Values "global" "pools" "image" "imageRegistry" "imagePullPolicy" "imagePullSecrets" "rayVersion"
  "secrets" "head" "frontend" "env" "podSecurityContext" "securityContext" "volumes" "drainSeconds" "autoscaler"
  "upgrade" "headRecovery" "services" "ingress" "networkPolicy" "rayTokenAuth" "monitoring" -}}
{{- $pools := dict -}}
{{- range $name, $pool := include "kvferry.pools" . | fromJson }}{{ $_ := set $pools $name $pool.args }}{{ end -}}
{{- $_ := set $args "pools" $pools -}}
{{- $_ := set $args "frontend_resources" (dict "frontend" 1) -}}
applications:
  - name: llm
    import_path: kvferry.deployments.app:build
    args:
      {{- /* As JSON, which has no line break inside a string for indenting to get wrong. */}}
      {{- toPrettyJson $args | nindent 6 }}
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}
grpc_options:
  port: 9000
  grpc_servicer_functions: [kvferry.deployments.grpc.service.add_to_server]
{{ end }}

{{/*
KubeRay starts a new cluster when a pod template changes, but its hash leaves out a worker group's bounds and every
pod's tolerations. (It leaves out scheduling gates too, which the chart doesn't offer.)
So the head's template carries a digest of them, and unless upgrades are in place, of all the settings.
*/}}
{{- define "kvferry.digest" -}}
{{- $parts := list .Values.frontend_replicas -}}
{{- range include "kvferry.pools" . | fromJson }}{{ $parts = append $parts (pick . "min" "max" "size") }}{{ end -}}
{{- range $name, $group := merge (include "kvferry.pools" . | fromJson) (dict "headgroup" .Values.head "frontend" .Values.frontend) -}}
  {{- with ($group.pod).tolerations }}{{ $parts = append $parts (dict $name .) }}{{ end -}}
{{- end -}}
{{- if not .Values.upgrade.inPlace }}{{ $parts = append $parts (include "kvferry.serveConfig" .) }}{{ end -}}
{{- toJson $parts | sha256sum -}}
{{- end }}
