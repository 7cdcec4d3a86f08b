{{/*
The pools as JSON, by name. Each has `args`, its part of the Serve config, and what its worker group needs.
Each rank reserves one `pool-NAME`, a Ray resource that only the pool's own pods have.
*/}}
{{- define "kvferry.pools" -}}
{{- $engine := .Values.engine | default dict -}}
{{- $given := .Values.pools -}}
{{- if not $given -}}
  {{- $device := $engine.device | default "cpu" -}}
  {{- $given = dict "main" (dict "device" $device "image" (ternary .Values.image "" (eq $device "cpu"))) -}}
{{- end -}}
{{- $pools := dict -}}
{{- range $name, $pool := $given -}}
  {{- $size := $pool.tensor_parallel_size | default $engine.tensor_parallel_size | default 1 | int -}}
  {{- $min := dig "min_replicas" 1 $pool | int -}}
  {{- $pod := $pool.pod | default dict -}}
  {{- $resources := merge (dict (print "pool-" $name) 1) ($pool.resources | default dict) -}}
  {{- $_ := set $pools $name (dict
    "args" (set (omit $pool "image" "pod") "resources" $resources)
    "device" ($pool.device | default $engine.device | default "auto")
    "image" ($pool.image | default "")
    "pod" $pod
    "size" $size
    "ranks" ($pod.ranks | default $size)
    "min" $min
    "max" ($pool.max_replicas | default $min | default 1)) -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* What a pool's pod offers to Ray. It is stated in full, since the autoscaler plans from it before a pod exists. */}}
{{- define "kvferry.poolStartParams" -}}
{{- $ranks := int .ranks -}}
{{- $custom := dict -}}
{{- range $name, $amount := .args.resources -}}
  {{- $_ := set $custom $name (mulf $amount $ranks | ceil | int) -}}
{{- end -}}
{{- if eq .device "neuron" }}{{ $_ := set $custom "neuron_cores" $ranks }}{{ end -}}
{{/* The spare CPU is for the replica's own actor, which would otherwise go to another pod. */}}
num-cpus: {{ mulf (.args.num_cpus | default 0) $ranks | ceil | add1 | quote }}
num-gpus: {{ ternary $ranks 0 (eq .device "cuda") | quote }}
resources: {{ toJson $custom | squote | toJson }}
{{- end }}

{{/* A pool's pod settings as JSON, with a device for each rank unless its limits ask for devices in another way. */}}
{{- define "kvferry.poolPod" -}}
{{- $pod := deepCopy .pod -}}
{{- $resource := get (dict "cuda" "nvidia.com/gpu" "neuron" "aws.amazon.com/neuroncore") .device -}}
{{- $limits := dig "resources" "limits" dict $pod | keys | join " " -}}
{{- if and $resource (not (contains (dir $resource) $limits)) -}}
  {{- $pod = merge $pod (dict "resources" (dict "limits" (dict $resource .ranks))) -}}
{{- end -}}
{{- toJson $pod -}}
{{- end }}
