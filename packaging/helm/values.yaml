# docs/kubernetes.md explains these values, and how to create the Secrets that they name.

# 1 runs a single broker, and 3 or 5 run a replicated group. Read the manual before you change
# this value on a release that has data.
replicas: 1

image:
  # Required. Build the repository's Dockerfile, and push the image to your own registry.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of the Secrets that the registry needs.
  pullSecrets: []

# At least one of these two Secrets is required.
users:
  # A Secret whose key users.toml holds the users file.
  secret: ""
  # A Secret whose key password holds the password of the administrator "admin".
  adminSecret: ""

tls:
  # A Secret with the keys tls.crt and tls.key. It is required unless allowPlaintext is true.
  secret: ""
  # A Secret whose key ca.crt holds the authorities whose client certificates count as logins.
  clientCaSecret: ""
  # Lets passwords and messages cross the network unencrypted.
  allowPlaintext: false

replication:
  # Required for a group. A Secret whose key replica.secret holds at least 32 random characters.
  secret: ""
  # Keeps each replica on a node of its own. Without it, one node's failure can stop the group.
  requireSeparateNodes: true
  # The cluster's DNS domain. It is part of each replica's address, which can never change.
  clusterDomain: cluster.local

# The text of the settings file. The chart itself sets the data directory, the addresses, the users
# file, the certificate and the replicas.
settings: ""

log:
  level: info
  format: json

# Each port accepts every protocol, so the names are only a convention. null removes a port.
ports:
  amqps: 5671
  amqp: 5672
  stomp: 61613
  websocket: 61614
  openwire: 61616

# The address that the ports listen on. Use "[::]" in a cluster whose pods have IPv6 addresses.
listenAddress: 0.0.0.0

service:
  type: ClusterIP
  annotations: {}
  # Whether the Service also has port 8161, with the console and the HTTP API.
  http: true

# The volume of each broker. Kubernetes does not let an upgrade change these values.
persistence:
  size: 10Gi
  # The default is the cluster's default class.
  storageClass: ""

# This much memory covers the broker's default limits with about 10,000 connections.
resources:
  requests:
    cpu: 500m
    memory: 1Gi
  limits:
    memory: 1Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Without this policy, Kubernetes changes the mode of every journal file at every start.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
nodeAffinity: {}

# These lists are added to the pod as they are, for example to supply a bridge's password.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

monitoring:
  # Creates a PodMonitor, which needs the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}
    # Required. A Secret with the keys username and password of a user who may read /metrics.
    loginSecret: ""
    # A Secret whose key ca.crt holds the authority of the broker's certificate. The default is the
    # authorities that Prometheus trusts.
    caSecret: ""
    # A name in the broker's certificate. The default is the Service's, NAME.NAMESPACE.svc.
    serverName: ""
    interval: 30s
  # Creates a PrometheusRule with the alerts of monitoring/alerts.yaml, for this release only.
  alerts:
    enabled: false
    labels: {}
    # The names of the alerts to leave out, for example to replace them with your own thresholds.
    disabled: []
  # Creates a ConfigMap with monitoring/dashboard.json, for Grafana's sidecar to load.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
