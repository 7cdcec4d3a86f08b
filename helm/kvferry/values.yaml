# The application. These are the `args` of a Serve config, and its other keys, such as `limits`, work too.

# A Hugging Face name, or a folder that every pod mounts (see volumes.extra).
model: ""
engine: {}
# Each pool becomes a worker group. Beside a Serve config's keys it has:
#   image: required.
#   pod: the keys of head.pod below, and `ranks`, the ranks in one pod (default: tensor_parallel_size).
# With no pools there is one, `main`, on the CPU with `image`.
pools: {}
cache:
  # A pod's tiers end this long after its replica, so that Ray can remove the pod.
  linger_s: 60
# Front-end pods. Each has an ingress, a tokenizer and a detokenizer.
frontend_replicas: 1

# Images. None is published: build them from the Dockerfile.

# For the head, the front end and `helm test`.
image: kvferry:0.1.0-cpu
# Goes before every image's name, such as registry.example.com/team.
imageRegistry: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# The version in the images.
rayVersion: 2.61.0

# Existing Secrets in the release's namespace. One with no name is not used.
secrets:
  hubToken: {name: "", key: token}
  apiKey: {name: "", key: key}

# Pods.

# Runs Ray's control plane and the cache manager.
head:
  # Also: env, labels, annotations, nodeSelector, tolerations, affinity, topologySpreadConstraints,
  # priorityClassName, runtimeClassName, schedulerName and serviceAccountName.
  pod:
    resources:
      requests: {cpu: 1}
      limits: {memory: 6Gi}
frontend:
  pod:
    resources:
      requests: {cpu: 1}
      limits: {memory: 4Gi}
  # A new pod gets no traffic until the model has loaded. It is replaced if that takes longer than this.
  startupSeconds: 3600
# Variables for every pod, as a container's `env`.
env: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
volumes:
  # Volume sources, such as {persistentVolumeClaim: {claimName: models}}. Default: an emptyDir.
  # Downloaded models and compiled kernels, at /cache in every pod.
  modelCache: {}
  # At cache.disk_dir in the pools' pods.
  diskTier: {}
  # The size of /dev/shm, for Ray's object store and tensor-parallel ranks.
  sharedMemory: 2Gi
  # More volumes and mounts for every pod.
  extra: []
  extraMounts: []

# How long a deleted pod may drain. Serve waits for a replacement replica until shutdown_grace_s (120) plus 20 s are
# left. If you set shutdown_grace_s, a pod gets at least that long.
drainSeconds: 180
autoscaler:
  # How long a pod with nothing on it is kept.
  idleSeconds: 60
upgrade:
  # false: any change starts a second Ray cluster, and the first serves until that is ready.
  # true: a change of settings alone restarts the replicas in their pods. It needs no spare devices, but interrupts.
  inPlace: false
# With the address (host:port) of a Redis, the other pods outlive the head.
headRecovery:
  redisAddress: ""
  redisUsername: ""
  redisPassword: {name: "", key: password}

# Network.

services:
  http: {type: ClusterIP, port: 8000, annotations: {}}
  grpc: {type: ClusterIP, port: 9000, annotations: {}}
# An Ingress for each protocol that is given a host.
ingress:
  http: {host: "", className: "", tlsSecret: "", annotations: {}}
  grpc: {host: "", className: "", tlsSecret: "", annotations: {}}
networkPolicy:
  enabled: true
  # Who may reach the API, as a NetworkPolicy's `from`. Default: anyone.
  clients: []
  # The KubeRay operator, which may reach Ray's dashboard. With no namespace, it may be in any.
  operator:
    namespace: ""
    podLabels: {app.kubernetes.io/component: kuberay-operator}
# Ray's own ports ask for a token, which KubeRay makes and keeps in a Secret.
rayTokenAuth: true

monitoring:
  # Needs the Prometheus operator.
  podMonitor: {enabled: false, interval: 15s, labels: {}}
  # The rules in files/alerts.yaml as a PrometheusRule. They read the PodMonitor's metrics.
  alerts: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
