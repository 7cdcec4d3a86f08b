{{/* What values.schema.json can't say, or can't say clearly. */}}
{{- define "kvferry.check" -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,46}$" .Release.Name) -}}
  {{- fail "KubeRay needs a release name that starts with a letter, has no dot, and has at most 47 characters." -}}
{{- end -}}
{{- if not .Values.model -}}
  {{- fail "model is not set. Give a Hugging Face name or a folder, or start from a file in the chart's examples." -}}
{{- end -}}
{{- include "kvferry.checkCacheSize" (list "engine" .Values.engine) -}}
{{- $cache := .Values.cache | default dict -}}
{{- if ne (empty $cache.disk_dir) (empty $cache.disk_size) -}}
  {{- fail "The disk tier needs both cache.disk_dir and cache.disk_size. Set both, or neither." -}}
{{- end -}}
{{- if and $cache.disk_dir (not (isAbs $cache.disk_dir)) -}}
  {{- fail "cache.disk_dir is where volumes.diskTier is mounted. Give an absolute path, such as /kv." -}}
{{- end -}}
{{- if and .Values.volumes.diskTier (not $cache.disk_dir) -}}
  {{- fail "volumes.diskTier is set, but there is no disk tier. Set cache.disk_dir and cache.disk_size." -}}
{{- end -}}
{{- with .Values.headRecovery -}}
  {{- if and (or .redisUsername .redisPassword.name) (not .redisAddress) -}}
    {{- fail "headRecovery has a login but no redisAddress. Set it to the Redis's host:port." -}}
  {{- end -}}
{{- end -}}
{{- if and (.Values.monitoring.alerts).enabled (not .Values.monitoring.podMonitor.enabled) -}}
  {{- fail "monitoring.alerts reads the PodMonitor's metrics. Set monitoring.podMonitor.enabled too." -}}
{{- end -}}
{{- $roles := list -}}
{{- range $name, $pool := include "kvferry.pools" . | fromJson -}}
  {{- include "kvferry.checkPool" (list $name $pool) -}}
  {{- if not $pool.args.overflow }}{{ $roles = append $roles ($pool.args.role | default "both") }}{{ end -}}
{{- end -}}
{{- range list "prefill" "decode" -}}
  {{- if not (or (has . $roles) (has "both" $roles)) -}}
    {{- fail (printf "pools: none does the %s without being overflow. Give one the role %s or both." . .) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "kvferry.checkPool" -}}
{{- $name := first . -}}
{{- $key := print "pools." $name -}}
{{- $pool := last . -}}
{{- if or (not (regexMatch "^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$" $name)) (has $name (list "frontend" "headgroup")) -}}
  {{- fail (print $key " can't name a worker group. Use up to 32 lower-case letters, digits and hyphens, but not frontend or headgroup.") -}}
{{- end -}}
{{- if not $pool.image -}}
  {{- fail (print $key ".image is not set. Build the Dockerfile's target for this pool's device, and name the image here.") -}}
{{- end -}}
{{- if eq $pool.device "auto" -}}
  {{- fail (print $key ".device must name a device, such as cpu or cuda: a pod asks for its devices before it starts, so auto can't work.") -}}
{{- end -}}
{{- if gt (int $pool.min) (int $pool.max) -}}
  {{- fail (printf "%s.min_replicas (%d) is above %s.max_replicas (%d). Lower the one or raise the other." $key (int $pool.min) $key (int $pool.max)) -}}
{{- end -}}
{{- if mod $pool.size $pool.ranks -}}
  {{- fail (printf "%s.pod.ranks (%d) must divide tensor_parallel_size (%d). Remove it to keep a replica in one pod." $key (int $pool.ranks) (int $pool.size)) -}}
{{- end -}}
{{- range $kind := list "limits" "requests" -}}
  {{- range $resource, $count := pick (dig "resources" $kind dict $pool.pod) "nvidia.com/gpu" "aws.amazon.com/neuroncore" -}}
    {{- if ne (int $count) (int $pool.ranks) -}}
      {{- fail (printf "%s.pod.resources.%s asks for %v of %s, but a pod has %d rank(s). Remove it: it follows from tensor_parallel_size." $key $kind $count $resource (int $pool.ranks)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- include "kvferry.checkCacheSize" (list $key $pool.args) -}}
{{- end }}

{{- define "kvferry.checkCacheSize" -}}
{{- $settings := last . | default dict -}}
{{- if and $settings.kv_cache_size $settings.num_kv_blocks -}}
  {{- fail (print (first .) ": kv_cache_size and num_kv_blocks both size the KV cache. Set only one.") -}}
{{- end -}}
{{- end }}
