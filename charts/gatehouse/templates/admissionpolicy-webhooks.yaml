{{- /*
The right to write a webhook configuration would let a thief send every object in the cluster anywhere.
A hook may always ask for less than it says here, so an older release's hooks pass during an upgrade.
*/}}
{{- if and .Values.admissionPolicy.enabled .Values.webhooks.register }}
{{- $name := include "gatehouse.fullname" . }}
{{- $guard := (include "gatehouse.config" . | fromYaml).internalDomain }}
{{- $url := include "gatehouse.extraSetting" (list . "webhook-url" "GATEHOUSE_WEBHOOK_URL") | trimSuffix "/" }}
{{- $port := include "gatehouse.extraSetting" (list . "service-port" "") | default "443" }}
{{- /* The pod hook's condition in manifests/webhooks, and in earlier releases. */}}
{{- $conditions := list
  "(object.metadata.?annotations[?'autocert.step.sm/name'].orValue('') != '' || !(object.metadata.?annotations[?'gatehouse.dev/trust-only'].orValue('') in ['', 'false']) || object.spec.?volumes.orValue([]).exists(volume, volume.name.startsWith('gatehouse-enrolment'))) && !object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
  "object.metadata.?annotations[?'autocert.step.sm/name'].orValue('') != '' && !('kubernetes.io/config.mirror' in object.metadata.annotations)" }}
{{- $mutating := print $name "-mutating" }}
{{- $validating := print $name "-validating" }}
{{- $protection := print $name "-namespace-protection" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-webhooks
  labels:
    {{- include "gatehouse.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [CREATE, UPDATE]
  matchConditions:
    {{- include "gatehouse.operatorOnly" . | nindent 4 }}
    - name: its-own
      expression: >-
        object.metadata.name in (request.resource.resource == "mutatingwebhookconfigurations" ?
        [{{ quote $mutating }}] : [{{ quote $validating }}, {{ quote $protection }}])
  variables:
    # Hooks that a person has edited, with repair paused, stay as they are when the operator annotates them.
    - name: hooks
      expression: >-
        oldObject != null && dyn(oldObject).?webhooks == dyn(object).?webhooks ? [] : dyn(object).?webhooks.orValue([])
    - name: home
      expression: request.userInfo.username.split(":")[2]
    - name: shipped
      expression: >-
        {
          "pods.gatehouse.dev": {
            "configuration": [{{ quote $mutating }}], "path": ["/mutate"],
            "apiGroups": [""], "operations": ["CREATE"], "resources": ["pods"]},
          "workloads.gatehouse.dev": {
            "configuration": [{{ quote $validating }}], "path": ["/validate/workloads"],
            "apiGroups": ["", "apps", "batch", "networking.k8s.io"], "operations": ["CREATE", "UPDATE"],
            "resources": ["cronjobs", "daemonsets", "deployments", "ingresses", "jobs", "pods", "replicationcontrollers", "services", "statefulsets"]},
          {{- if $guard.enabled }}
          "internal-domain.gatehouse.dev": {
            "configuration": [{{ quote $validating }}], "path": ["/webhooks/admission/validate-internal-domain"],
            "apiGroups": [""], "operations": ["CREATE", "UPDATE", "DELETE"], "resources": ["secrets"]},
          {{- end }}
          "namespaces.gatehouse.dev": {
            "configuration": [{{ quote $protection }}], "path": ["/validate/namespaces"],
            "apiGroups": [""], "operations": ["DELETE"], "resources": ["namespaces"]}
        }
  validations:
    - expression: >-
        variables.hooks.all(h, h.name in variables.shipped && object.metadata.name in variables.shipped[h.name].configuration &&
        h.?rules.orValue([]).all(rule, ["apiGroups", "operations", "resources"].all(field,
          rule[field].all(item, item in variables.shipped[h.name][field]))))
      reason: Forbidden
      message: Gatehouse's hooks may have only the names and rules that it ships with.
    - expression: >-
        variables.hooks.all(h, h.name in variables.shipped && variables.shipped[h.name].path.exists(path,
          has(h.clientConfig.service) ?
          h.clientConfig.service.namespace == variables.home && h.clientConfig.service.name == {{ quote $name }} &&
          h.clientConfig.service.port == {{ $port | int }} && h.clientConfig.service.?path.orValue("") == path :
          {{ if $url }}h.clientConfig.url == {{ toJson $url }} + path{{ else }}false{{ end }}))
      reason: Forbidden
      message: Gatehouse's hooks may call only its own Service, or the --webhook-url in the chart's extraArgs.
    - expression: >-
        variables.hooks.all(h, h.name != "pods.gatehouse.dev" ||
        (h.namespaceSelector.?matchLabels[?"autocert.step.sm"].orValue("") == "enabled" &&
        h.?matchConditions.orValue([]).exists(c, c.expression in [{{ range $i, $text := $conditions }}{{ if $i }}, {{ end }}{{ quote $text }}{{ end }}]) &&
        h.namespaceSelector.?matchExpressions.orValue([]).exists(e, e.key == "kubernetes.io/metadata.name" &&
          e.operator == "NotIn" && "kube-system" in e.values && variables.home in e.values))) &&
        variables.hooks.all(h, h.name != "internal-domain.gatehouse.dev" ||
        (h.objectSelector.?matchLabels[?{{ $guard.labelKey | default "gardener.cloud/role" | quote }}].orValue("") ==
          {{ $guard.labelValue | default "internal-domain" | quote }} &&
        h.?matchConditions.orValue([]).exists(c, c.expression ==
          "request.namespace == '{{ $guard.namespace | default "garden" }}' || request.namespace.startsWith('{{ $guard.seedNamespacePrefix | default "seed-" }}')")))
      reason: Forbidden
      message: Gatehouse's hooks may select no more than they ship with.
    - expression: variables.hooks.all(h, h.name != "workloads.gatehouse.dev" || h.failurePolicy == "Ignore")
      reason: Forbidden
      message: Gatehouse's hook on workloads must fail open.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-webhooks
  labels:
    {{- include "gatehouse.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-webhooks
  validationActions: [Deny]
{{- end }}
