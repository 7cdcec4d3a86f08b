# The schema of the chart's own values. scripts/chart_schema.py joins it with the application's settings to make
# kvferry/values.schema.json. A mapping with `properties` is an object that refuses other keys.
shared:
  - &text {type: string}
  - &switch {type: boolean}
  - &object {type: object}
  - &objects {type: array, items: *object}
  - &texts {type: object, additionalProperties: *text}
  - &image {type: string, pattern: '^\S*$'}
  - &quantity {type: [string, number], pattern: '^[0-9]*\.?[0-9]+(m|[kMGTPE]|[KMGTPE]i|[eE][0-9]+)?$'}
  - &quantities
    type: object
    propertyNames: {pattern: '^(cpu|memory|ephemeral-storage|hugepages-.+|.+/.+)$'}
    additionalProperties: *quantity
  - &secret
    properties:
      name: {type: string, pattern: '^[a-z0-9.-]*$'}
      key: {type: string, pattern: '^[A-Za-z0-9._-]+$'}
    required: [name, key]
  - &env
    type: array
    items:
      properties: {name: *text, value: *text, valueFrom: *object}
      required: [name]
  - &pod
    resources:
      properties: {requests: *quantities, limits: *quantities}
    env: *env
    labels: *texts
    annotations: *texts
    nodeSelector: *texts
    tolerations: *objects
    affinity: *object
    topologySpreadConstraints: *objects
    priorityClassName: *text
    runtimeClassName: *text
    schedulerName: *text
    serviceAccountName: *text
  - &service
    properties:
      type: {enum: [ClusterIP, NodePort, LoadBalancer]}
      port: {type: integer, minimum: 1, maximum: 65535}
      annotations: *texts
    required: [type, port]
  - &ingress
    properties: {host: *text, className: *text, tlsSecret: *text, annotations: *texts}

# Those that the templates know how to ask Kubernetes for.
devices: [cpu, cuda, neuron, openvino]

pool:
  image: *image
  pod:
    properties:
      <<: *pod
      ranks: {type: integer, minimum: 1}
  # The names end up in a shell command.
  resources:
    type: object
    propertyNames: {pattern: '^[A-Za-z0-9_.:/-]+$'}
    additionalProperties: {type: number, exclusiveMinimum: 0}

values:
  image: {<<: *image, minLength: 1}
  imageRegistry: *image
  imagePullPolicy: {enum: [Always, IfNotPresent, Never]}
  imagePullSecrets:
    type: array
    items: {properties: {name: *text}, required: [name]}
  rayVersion: {type: string, pattern: '^[0-9]+\.[0-9]+\.[0-9]+$'}
  secrets:
    properties: {hubToken: *secret, apiKey: *secret}
    required: [hubToken, apiKey]
  head:
    properties:
      pod: {properties: *pod}
  frontend:
    properties:
      pod: {properties: *pod}
      startupSeconds: {type: integer, minimum: 60}
    required: [startupSeconds]
  env: *env
  podSecurityContext: *object
  securityContext: *object
  volumes:
    properties:
      modelCache: {<<: *object, maxProperties: 1}
      diskTier: {<<: *object, maxProperties: 1}
      sharedMemory: {<<: *quantity, type: string}
      extra: *objects
      extraMounts: *objects
    required: [sharedMemory]
  drainSeconds: {type: integer, minimum: 1}
  autoscaler:
    properties:
      idleSeconds: {type: integer, minimum: 0}
  upgrade:
    properties: {inPlace: *switch}
  headRecovery:
    properties:
      # No login in it: that would put a password in the RayService.
      redisAddress: {type: string, pattern: '^[^@\s]*$'}
      redisUsername: *text
      redisPassword: *secret
    required: [redisPassword]
  services:
    properties: {http: *service, grpc: *service}
    required: [http, grpc]
  ingress:
    properties: {http: *ingress, grpc: *ingress}
  networkPolicy:
    properties:
      enabled: *switch
      clients: *objects
      operator:
        properties:
          namespace: *text
          podLabels: {<<: *texts, minProperties: 1}
        required: [podLabels]
    required: [operator]
  rayTokenAuth: *switch
  monitoring:
    properties:
      podMonitor:
        properties:
          enabled: *switch
          interval: {type: string, pattern: '^([0-9]+(ms|s|m|h))+$'}
          labels: *texts
      alerts:
        properties: {enabled: *switch, labels: *texts}
      dashboard:
        properties: {enabled: *switch, labels: *texts}
    required: [podMonitor, dashboard]
