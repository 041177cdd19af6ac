{{- /* Takes (list NEW OLD KEY). The result is true if the two maps differ in nothing but that key. */}}
{{- define "gatehouse.sameBut" -}}
{{- $new := index . 0 }}{{ $old := index . 1 }}{{ $key := index . 2 -}}
{{ $new }}.all(k, k == "{{ $key }}" || (k in {{ $old }} && {{ $new }}[k] == {{ $old }}[k])) && {{ $old }}.all(k, k == "{{ $key }}" || k in {{ $new }})
{{- end }}

{{- if and .Values.admissionPolicy.enabled ((include "gatehouse.config" . | fromYaml).caInjection).enabled }}
{{- $name := include "gatehouse.fullname" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-ca-bundles
  labels:
    {{- include "gatehouse.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io, apiextensions.k8s.io, apiregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations, customresourcedefinitions, apiservices]
        operations: [UPDATE]
  matchConditions:
    {{- include "gatehouse.operatorOnly" . | nindent 4 }}
    {{- if .Values.webhooks.register }}
    - name: not-its-own
      expression: >-
        !(request.resource.resource == "mutatingwebhookconfigurations" && request.name == "{{ $name }}-mutating") &&
        !(request.resource.resource == "validatingwebhookconfigurations" &&
          request.name in ["{{ $name }}-validating", "{{ $name }}-namespace-protection"])
    {{- end }}
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - expression: oldObject.metadata.?annotations[?"gatehouse.dev/inject-ca"].orValue("").trim().lowerAscii() == "true"
      reason: Forbidden
      message: Gatehouse may change only objects with the annotation gatehouse.dev/inject-ca=true.
    {{- $only := "Gatehouse may change nothing but caBundle fields." }}
    - expression: >-
        ["labels", "annotations", "finalizers", "ownerReferences"].all(k,
          variables.new.metadata[?k] == variables.old.metadata[?k])
      reason: Forbidden
      message: {{ $only }}
    {{- /* CEL has no index before 1.32, and matching the hooks by name would cost too much with hundreds of them. */}}
    {{- $fields := list "name" "rules" "failurePolicy" "matchPolicy" "namespaceSelector" "objectSelector" "sideEffects" "timeoutSeconds" "admissionReviewVersions" "reinvocationPolicy" "matchConditions" "clientConfig.?url" "clientConfig.?service" }}
    {{- $outline := printf ".?webhooks.orValue([]).map(w, [dyn(size(w)), dyn(w.?%s)])" (join "), dyn(w.?" $fields) }}
    - expression: >-
        variables.new{{ $outline }} ==
        variables.old{{ $outline }}
      reason: Forbidden
      message: {{ $only }}
    - expression: >-
        request.resource.resource != "apiservices" ||
        ({{ include "gatehouse.sameBut" (list "variables.new.spec" "variables.old.spec" "caBundle") }})
      reason: Forbidden
      message: {{ $only }}
    - expression: >-
        request.resource.resource != "customresourcedefinitions" ||
        {{- range $path, $key := dict "" "conversion" ".conversion" "webhook" ".conversion.webhook" "clientConfig" ".conversion.webhook.clientConfig" "caBundle" }}
        {{ if $path }}&& {{ end }}{{ include "gatehouse.sameBut" (list (print "variables.new.spec" $path) (print "variables.old.spec" $path) $key) }}
        {{- end }}
      reason: Forbidden
      message: {{ $only }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-ca-bundles
  labels:
    {{- include "gatehouse.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-ca-bundles
  validationActions: [Deny]
{{- end }}
