{{/* The pod template of a Ray node. Takes a dict of root, component (head, frontend or engine), image and pod. */}}
{{- define "kvferry.pod" -}}
{{- $values := .root.Values -}}
{{- $pod := .pod | default dict -}}
{{- $isHead := eq .component "head" -}}
{{- $diskDir := and (eq .component "engine") ($values.cache).disk_dir -}}
{{- $labels := set (include "kvferry.selector" .root | fromYaml) "app.kubernetes.io/component" .component -}}
{{- $annotations := ternary (dict "checksum/settings" (include "kvferry.digest" .root)) dict $isHead -}}
metadata:
  labels:
    {{- merge $labels ($pod.labels | default dict) | toYaml | nindent 4 }}
  {{- with merge $annotations ($pod.annotations | default dict) }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- range $key, $value := omit $pod "ranks" "resources" "env" "labels" "annotations" }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  {{- /* Only the autoscaler, beside the head, calls Kubernetes. */}}
  automountServiceAccountToken: {{ $isHead }}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add (include "kvferry.drainSeconds" .root) 15 }}
  securityContext:
    {{- toYaml $values.podSecurityContext | nindent 4 }}
  containers:
    - name: ray
      image: {{ include "kvferry.image" (list .root .image) }}
      imagePullPolicy: {{ $values.imagePullPolicy }}
      securityContext:
        {{- toYaml $values.securityContext | nindent 8 }}
      resources:
        {{- toYaml ($pod.resources | default dict) | nindent 8 }}
      env:
        {{- include "kvferry.env" . | trim | nindent 8 }}
      {{- if ne .component "engine" }}
      ports:
        - {name: serve, containerPort: 8000}
        - {name: serve-grpc, containerPort: 9000}
        {{- if $isHead }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      {{- end }}
      {{- include "kvferry.probes" . | nindent 6 }}
      volumeMounts:
        - {name: model-cache, mountPath: /cache}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- with $diskDir }}
        - {name: disk-tier, mountPath: {{ toJson . }}}
        {{- end }}
        {{- range $values.volumes.extraMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {{ merge (dict "name" "model-cache") ($values.volumes.modelCache | default (dict "emptyDir" dict)) | toJson }}
    - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $values.volumes.sharedMemory | quote }}}}
    {{- if $diskDir }}
    - {{ merge (dict "name" "disk-tier") ($values.volumes.diskTier | default (dict "emptyDir" dict)) | toJson }}
    {{- end }}
    {{- range $values.volumes.extra }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{/* A pod outlasts the grace of its requests, and the 20 s in which an engine then saves its blocks. */}}
{{- define "kvferry.drainSeconds" -}}
{{- $grace := .Values.shutdown_grace_s -}}
{{- max .Values.drainSeconds (ternary 0 (add (ceil $grace) 20) (empty $grace)) -}}
{{- end }}

{{/* The last of a name wins. The order is kept, since $(NAME) can refer only to an earlier variable. */}}
{{- define "kvferry.env" -}}
{{- $names := list -}}
{{- $variables := dict -}}
{{- range concat (include "kvferry.chartEnv" . | fromYamlArray) .root.Values.env ((.pod).env | default list) -}}
  {{- $names = append $names .name -}}
  {{- $_ := set $variables .name . -}}
{{- end -}}
{{- range uniq $names }}
- {{ get $variables . | toJson }}
{{- end }}
{{- end }}

{{- define "kvferry.chartEnv" -}}
{{- $values := .root.Values -}}
# Serve's fast path: without it a streamed token costs several times the CPU.
- {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
- {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
# Or HAProxy misses hang-ups.
- {name: RAY_SERVE_HAPROXY_RETRY_ON, value: "conn-failure\n    no option splice-request"}
# Or a proxy's reload cuts streams after 120 s, and a dead proxy is missed for 30 s.
- {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "604800"}
- {name: RAY_SERVE_PORT_QUARANTINE_S, value: "150"}
- {name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S, value: "0.2"}
- {name: RAY_worker_niceness, value: "0"}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ include "kvferry.drainSeconds" .root | quote }}}
# AWS's Neuron image has another patch release of Python than the other images.
- {name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL, value: minor}
- {name: XDG_CACHE_HOME, value: /cache}
# Every pod needs the hub, since Serve may build the graph on any.
{{- if $values.secrets.hubToken.name }}
- name: HF_TOKEN
  {{- include "kvferry.fromSecret" $values.secrets.hubToken | nindent 2 }}
{{- end }}
{{- if and $values.secrets.apiKey.name (eq .component "frontend") }}
- name: KVFERRY_API_KEY
  {{- include "kvferry.fromSecret" $values.secrets.apiKey | nindent 2 }}
{{- end }}
{{- end }}

{{/*
Ray's agent answers for the node; Serve itself replaces an engine that fails.
The front end is first ready when a request can be served. After that it stays in the Services while engines restart,
so that requests queue.
*/}}
{{- define "kvferry.probes" -}}
livenessProbe:
  httpGet: {path: /api/healthz, port: 52365}
  initialDelaySeconds: 30
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 30
readinessProbe:
  {{- if eq .component "frontend" }}
  httpGet: {path: /-/healthz, port: serve}
  {{- else }}
  httpGet: {path: /api/healthz, port: 52365}
  {{- end }}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
{{- if eq .component "frontend" }}
startupProbe:
  httpGet: {path: /health, port: serve}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: {{ div .root.Values.frontend.startupSeconds 10 }}
{{- end }}
{{- end }}
