{{- $name := include "gatehouse.fullname" . }}
{{- $config := include "gatehouse.config" . | fromYaml -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gatehouse.metadata" . | nindent 2 }}
rules:
  # To start leader election. RBAC can't limit a plain create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # To take, renew and hand over the lead.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ quote $name }}]
    verbs: [get, update]
  {{- with include "gatehouse.ownSecrets" . | fromJsonArray }}
  # To store the operator's CAs at first start.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # To load and rotate them.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson . }}
    verbs: [get, list, watch, update]
  {{- end }}
  {{- with ($config.ca).secretName }}
  # To load and reload the supplied CA.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ quote . }}]
    verbs: [get, list, watch]
  {{- end }}
  {{- with (($config.ca).vault).clientCertSecretName }}
  # To present a client certificate to Vault.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ quote . }}]
    verbs: [get]
  {{- end }}
  {{- with ($config.trust).configMap }}
  # To follow the additional roots.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ quote . }}]
    verbs: [get, list, watch]
  {{- end }}
  # A replica finds out which rollout it belongs to...
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  # ...and which is current, so that old and new replicas don't undo each other's webhooks or issuer.
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [{{ quote $name }}]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gatehouse.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    namespace: {{ .Release.Namespace | quote }}
    name: {{ quote $name }}
