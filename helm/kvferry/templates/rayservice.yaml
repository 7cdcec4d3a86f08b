{{- include "kvferry.check" . -}}
{{- /* Blocks travel outside Ray's object store, so it can be small. */ -}}
{{- $objectStore := "268435456" -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvferry.labels" . | nindent 4 }}
spec:
  {{- dict "serveConfigV2" (include "kvferry.serveConfig" .) | toYaml | nindent 2 }}
  excludeHeadPodFromServeSvc: true
  {{- /* Both clusters get traffic until the old one is deleted. Its pods then drain. */}}
  rayClusterDeletionDelaySeconds: 30
  rayClusterConfig:
    rayVersion: {{ .Values.rayVersion | quote }}
    {{- if .Values.rayTokenAuth }}
    authOptions: {mode: token}
    {{- end }}
    {{- with .Values.headRecovery }}
    {{- if .redisAddress }}
    gcsFaultToleranceOptions:
      redisAddress: {{ .redisAddress | quote }}
      {{- with .redisUsername }}
      redisUsername: {value: {{ toJson . }}}
      {{- end }}
      {{- if .redisPassword.name }}
      redisPassword:
        {{- include "kvferry.fromSecret" .redisPassword | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- end }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ int .Values.autoscaler.idleSeconds }}
      imagePullPolicy: {{ .Values.imagePullPolicy }}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        object-store-memory: {{ quote $objectStore }}
      template:
        {{- include "kvferry.pod" (dict "root" . "component" "head" "image" .Values.image "pod" .Values.head.pod) | nindent 8 }}
    workerGroupSpecs:
      {{- range $name, $pool := include "kvferry.pools" . | fromJson }}
      {{- $podsPerReplica := div $pool.size $pool.ranks }}
      {{- $pod := include "kvferry.poolPod" $pool | fromJson }}
      - groupName: {{ quote $name }}
        replicas: {{ mul $pool.min $podsPerReplica }}
        minReplicas: {{ mul $pool.min $podsPerReplica }}
        maxReplicas: {{ mul $pool.max $podsPerReplica }}
        rayStartParams:
          {{- include "kvferry.poolStartParams" $pool | trim | nindent 10 }}
          object-store-memory: {{ quote $objectStore }}
        template:
          {{- include "kvferry.pod" (dict "root" $ "component" "engine" "image" $pool.image "pod" $pod) | nindent 10 }}
      {{- end }}
      - groupName: frontend
        replicas: {{ int .Values.frontend_replicas }}
        minReplicas: {{ int .Values.frontend_replicas }}
        maxReplicas: {{ int .Values.frontend_replicas }}
        rayStartParams:
          num-cpus: "0"
          num-gpus: "0"
          {{- /* One each for an ingress, a tokenizer and a detokenizer. */}}
          resources: {{ dict "frontend" 3 | toJson | squote | toJson }}
          object-store-memory: {{ quote $objectStore }}
        template:
          {{- include "kvferry.pod" (dict "root" . "component" "frontend" "image" .Values.image "pod" .Values.frontend.pod) | nindent 10 }}
