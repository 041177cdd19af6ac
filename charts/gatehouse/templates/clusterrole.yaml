{{- $name := include "gatehouse.fullname" . }}
{{- $config := include "gatehouse.config" . | fromYaml }}
{{- $tokenSecrets := eq $config.enrollment "tokenSecret" }}
{{- $redeemsTokens := and $tokenSecrets (not $config.caUrl) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gatehouse.clusterMetadata" . | nindent 2 }}
rules:
  # To know which namespaces are enabled.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # Certificates go only to live pods, and the leader watches for those whose renewal is overdue.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # To size the agent so that the namespace admits it.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  # To record on a pod what it was issued, and to ask it to renew. This subresource can't change a pod's spec.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # To report on pods and CSRs.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # To check the ServiceAccount token that a pod enrolls with.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # The trust bundle. Server-side apply names what it creates, so the name limits that too.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gatehouse-ca-bundle]
    verbs: [get, list, watch, create, patch]
  # The roots again, where the cluster serves this kind.
  - apiGroups: [certificates.k8s.io]
    resources: [clustertrustbundles]
    resourceNames: ["gatehouse.dev:workload:roots"]
    verbs: [get, list, watch, create, patch, delete]
  # To answer the kubelet. Any pod can ask for that way, whatever `enrollment` is.
  - apiGroups: [certificates.k8s.io]
    resources: [podcertificaterequests]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [podcertificaterequests/status]
    verbs: [patch]
  {{- if eq $config.enrollment "auto" }}
  # To keep to the agent until every kubelet speaks the API server's version of these.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  {{- end }}
  # The operator's own signer.
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [gatehouse.dev/workload]
    verbs: [attest, sign{{ if $config.csr.enabled }}, approve{{ end }}]
  # No workload may have the Service address of the operator or of the API server.
  - apiGroups: [""]
    resources: [services]
    resourceNames: [{{ quote $name }}, kubernetes]
    verbs: [get, list, watch]
  # Nor the API server's own addresses.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [get, list, watch]
  {{- if .Values.webhooks.register }}
  # To register and repair the pod mutator. Where owner references are enforced, setting one takes `delete`.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}-mutating]
    verbs: [get, list, watch, create, patch, update, delete]
  # To register and repair the validators.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [{{ $name }}-validating]
    verbs: [get, list, watch, create, patch, update, delete]
  # To {{ if .Values.namespaceProtection.enabled }}register the namespace protector, and to remove it{{ else }}remove the namespace protector{{ end }} when protection is turned off.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [{{ $name }}-namespace-protection]
    verbs: [get, list, watch, delete{{ if .Values.namespaceProtection.enabled }}, create, patch, update{{ end }}]
  # This role owns the webhook configurations, so that uninstalling removes them.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [{{ quote $name }}]
    verbs: [get]
  # To see whether another installation with the same name is alive.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ quote $name }}]
    verbs: [get]
  {{- end }}
  {{- if $tokenSecrets }}
  # To hand a pod its one-time token{{ if $redeemsTokens }}, and to use the token up{{ end }}.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create{{ if $redeemsTokens }}, delete{{ end }}]
  {{- end }}
  {{- if include "gatehouse.serviceSecrets" . }}
  # To find the Services that ask for a Secret...
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  # ...and to keep those Secrets. Here and below, `update` is for an older release's replicas during an upgrade.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, update]
  {{- end }}
  {{- if ($config.caInjection).enabled }}
  # To keep the caBundle fields of the objects that ask for that.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [get, list, watch, patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list, watch, patch]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [get, list, watch, patch]
  {{- end }}
  {{- if $config.tokenCollector.enabled }}
  # To collect expired token Secrets.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch, delete]
  {{- end }}
  {{- if $config.internalDomain.enabled }}
  # A namespace may hold only one internal-domain Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list]
  # The internal domain can't change while one of these depends on it.
  - apiGroups: [{{ $config.internalDomain.dependents.group | default "" | quote }}]
    resources: [{{ $config.internalDomain.dependents.resource | quote }}]
    verbs: [list]
  {{- end }}
  {{- if .Values.namespaceProtection.enabled }}
  {{- range $config.namespaceProtection.kinds }}
  # A namespace that holds any of these can't be deleted.
  - apiGroups: [{{ .group | default "" | quote }}]
    resources: [{{ .resource | quote }}]
    verbs: [list]
  {{- end }}
  {{- end }}
  {{- if $config.csr.enabled }}
  # To find owned CSRs, and to remove them once delivered.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [get, list, watch, delete]
  # To record the decision and the certificate.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
    verbs: [patch, update]
  {{- with $config.csr.signers }}
  # Signers that issue what the operator approves.
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: {{ toJson . }}
    verbs: [approve]
  {{- end }}
  # To ask whether the requester could have written the Secret itself.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # To deliver the certificate, and to read and remove the key Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch, update, delete]
  # The delivered Secret's owner.
  - apiGroups: [quarks.cloudfoundry.org]
    resources: [quarkssecrets]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gatehouse.clusterMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    namespace: {{ .Release.Namespace | quote }}
    name: {{ quote $name }}
---
# To check a token's signature before its review. Some platforms refuse a role of ours that names the keys' URL.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-issuer-discovery
  labels:
    {{- include "gatehouse.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:service-account-issuer-discovery
subjects:
  - kind: ServiceAccount
    namespace: {{ .Release.Namespace | quote }}
    name: {{ quote $name }}
