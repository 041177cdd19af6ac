nameOverride: ""
fullnameOverride: ""

# The operator runs this image, and injects it into pods as the agent.
image:
  repository: localhost/gatehouse
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# A list such as [{name: my-registry}]. It is also the default of config.imagePullSecrets.
imagePullSecrets: []

replicaCount: 2
# error, warn, info, debug or trace.
logLevel: info
# Gatehouse handles a CSR when its quarks.cloudfoundry.org/monitored-id annotation has this value.
monitoredId: default

# The operator's config file; an autocert config.yaml can be pasted here. The chart grants only
# the permissions that the enabled features need. The keys, with their defaults:
config: {}
  # logFormat: json                # or text
  # enrollment: tokenSecret        # or serviceAccount, podCertificate or auto
  # namePolicy: strict             # or namespace, or open
  # restrictCertificatesToNamespace: true  # no default; autocert's key, in place of namePolicy
  # allowedNames: {}               # extra names that a namespace may use; the key "*" means all
  # clusterDomain: cluster.local
  # trustDomain: example.org       # an example; the host part of SPIFFE IDs
  # certLifetime: 24h
  # minCertLifetime: 5m
  # maxCertLifetime: 24h
  # tokenLifetime: 5m
  # caUrl: ""                      # use a step-ca instead of the built-in CA; see stepCA
  # bootstrapper: {}               # Container template
  # renewer: {}                    # Container template
  # certsVolume: {}                # Volume template
  # imagePullSecrets: []           # added to injected pods; must exist in their namespaces
  # ca:
  #   secretName: ""               # your own CA: a kubernetes.io/tls Secret in this namespace
  #   imported: false              # an intermediate from `gatehouse ca request` and `ca import`
  #   vault:                       # an intermediate from Vault or OpenBao; absent by default
  #     address: https://vault.example.com:8200
  #     role: gatehouse
  #     pkiPath: pki
  #     authPath: kubernetes
  #     namespace: ""
  #     caBundle: ""               # PEM; empty trusts the public roots
  #     issuer: ""                 # a name or ID; empty uses the engine's default issuer
  #     clientCertSecretName: ""   # a kubernetes.io/tls Secret in this namespace, if Vault asks for a certificate
  #     audience: vault
  #     lifetime: 168h
  #   rootLifetime: 87600h
  #   intermediateLifetime: 8760h
  #   servingRootLifetime: 87600h
  #   servingCertLifetime: 2160h
  # serviceSecrets:
  #   enabled: true                # false by default if csr or tokenCollector is off
  #   certLifetime: 2160h
  #   maxCertLifetime: 8760h
  # caInjection:
  #   enabled: false               # needs to patch every webhook configuration, CRD and APIService
  # trust:
  #   additionalRoots: []          # PEM texts
  #   configMap: other-clusters    # an example; in this namespace, with PEM text in each entry
  # tokenCollector:
  #   enabled: true
  # registration:
  #   keepSelectorKeys: [...]      # namespaceSelector keys that the platform adds; AKS's by default
  # internalDomain:
  #   enabled: true
  #   labelKey: gardener.cloud/role
  #   labelValue: internal-domain
  #   domainAnnotation: dns.gardener.cloud/domain
  #   providerAnnotation: dns.gardener.cloud/provider
  #   namespace: garden
  #   seedNamespacePrefix: seed-
  #   seedField: spec.seedName
  #   dependents: {group: core.gardener.cloud, resource: shoots}
  # namespaceProtection:
  #   kinds:                       # without a group, the core group
  #     - {group: terraform.appvia.io, resource: configurations}
  # csr:
  #   enabled: true
  #   signers: []                  # other signers whose CSRs may be approved

# With config.caUrl: a root, a password Secret, and the provisioner's name or kid are required.
stepCA:
  # The root certificate as PEM text, or else a ConfigMap in this namespace that holds it.
  root: ""
  rootConfigMap:
    name: ""
    key: root_ca.crt
  # A Secret in this namespace with the password of the provisioner's key.
  passwordSecret:
    name: ""
    key: password
  provisioner:
    name: ""
    kid: ""

namespaceProtection:
  # Off by default: while it is on and every replica is down, no namespace can be deleted.
  enabled: false

webhooks:
  # If false, you apply the webhook configurations yourself, and the operator gets no permissions on them.
  register: true
  # A Secret with tls.crt, tls.key and ca.crt, in place of the operator's own serving certificate.
  tlsSecretName: ""
  # PEM text. Only callers with a certificate from this CA reach the webhooks, so give the
  # API server one first.
  clientCA: ""

admissionPolicy:
  # Lets the operator write only the Secrets and ConfigMaps that it manages, a limit that RBAC can't express.
  # With any ValidatingAdmissionPolicy, an API server that lacks the fix kubernetes/kubernetes#135359 may
  # answer "namespace not found" to a write in a namespace that was created a moment ago.
  enabled: true

metrics:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor:
    enabled: false
    labels: {}
    # Empty means Prometheus's own interval.
    interval: ""
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# Limits ingress only. Each list holds NetworkPolicy peers; an empty one admits everybody.
networkPolicy:
  enabled: false
  # The API server's addresses, which differ from cluster to cluster.
  webhooksFrom: []
  # Pods with hostNetwork match no selector: add an ipBlock for their nodes.
  authorityFrom:
    - namespaceSelector:
        matchLabels:
          autocert.step.sm: enabled
  metricsFrom: []

podDisruptionBudget:
  enabled: true

# docs/reference/performance.md has the measurements behind these.
resources:
  requests:
    cpu: 100m
    memory: 64Mi
  limits:
    memory: 256Mi

# No user is set: the image's is 65532, and OpenShift assigns its own.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

ports:
  # GKE's default firewall rules let the API server reach port 10250. On Fargate and with hostNetwork,
  # the kubelet already uses that port, so choose another.
  webhooks: 10250
  authority: 9000
  metrics: 8080
# For a cluster whose API server can't reach pod addresses. Each replica then needs its own node.
hostNetwork: false
# Empty means ClusterFirst, or ClusterFirstWithHostNet with hostNetwork.
dnsPolicy: ""

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
# If empty, the replicas are spread across nodes where possible.
topologySpreadConstraints: []

extraArgs: []
extraEnv: []
