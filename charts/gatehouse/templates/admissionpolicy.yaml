{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "gatehouse.fullname" . }}
{{- $csr := (include "gatehouse.config" . | fromYaml).csr.enabled }}
{{- $services := include "gatehouse.serviceSecrets" . }}
{{- $own := include "gatehouse.ownSecrets" . | fromJsonArray }}
{{- $orOwn := empty $own | ternary "" (printf ", or its own (%s in its namespace)" (join " and " $own)) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gatehouse.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets, configmaps]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    {{- include "gatehouse.operatorOnly" . | nindent 4 }}
  variables:
    - name: target
      expression: 'request.operation == "DELETE" ? oldObject : object'
    - name: secret
      expression: request.resource.resource == "secrets"
    - name: own
      expression: >-
        request.namespace == request.userInfo.username.split(":")[2] &&
        {{ if $own }}variables.target.metadata.name in {{ toJson $own }}{{ else }}false{{ end }}
    - name: token
      expression: variables.target.metadata.?labels[?"autocert.step.sm/token"].orValue("") == "true"
    {{- if $csr }}
    # The old object counts too, or any Secret could be taken over by adding the label.
    - name: generated
      expression: >-
        [object, oldObject].all(o, o == null ||
        o.metadata.?labels[?"quarks.cloudfoundry.org/secret-kind"].orValue("") == "generated")
    {{- end }}
    # The operator's Secrets for Services. A Secret's type can't change, so only the label is checked on both.
    - name: forService
      {{- if $services }}
      expression: >-
        variables.secret && dyn(variables.target).type == "kubernetes.io/tls" &&
        [object, oldObject].all(o, o == null || o.metadata.?labels[?"gatehouse.dev/service-secret"].hasValue())
      {{- else }}
      expression: "false"
      {{- end }}
    # The label is the owner's consent, so it must have been there before.
    - name: consented
      {{- if $services }}
      expression: >-
        variables.secret && request.operation == "UPDATE" && dyn(object).type in ["Opaque", "kubernetes.io/tls"] &&
        [object, oldObject].all(o, o.metadata.?labels[?"gatehouse.dev/issue"].orValue("") == "true")
      {{- else }}
      expression: "false"
      {{- end }}
  validations:
    - expression: variables.secret || variables.target.metadata.name == "gatehouse-ca-bundle"
      reason: Forbidden
      message: Gatehouse may write no ConfigMap but gatehouse-ca-bundle.
    # A Secret of type service-account-token would be filled with another account's credential.
    - expression: '!variables.secret || request.operation == "DELETE" || variables.forService || variables.consented || dyn(object).type == "Opaque"'
      reason: Forbidden
      message: Gatehouse may write only Secrets of type Opaque{{ if $services }}, and TLS Secrets that have and keep the label gatehouse.dev/service-secret or gatehouse.dev/issue=true{{ end }}.
    - expression: >-
        !variables.secret || request.operation != "CREATE" ||
        variables.own || variables.forService || variables.token{{ if $csr }} || variables.generated{{ end }}
      reason: Forbidden
      message: >-
        Gatehouse may create only Secrets labeled autocert.step.sm/token=true
        {{- if $csr }} or quarks.cloudfoundry.org/secret-kind=generated{{ end }}
        {{- if $services }} or gatehouse.dev/service-secret{{ end }}{{ $orOwn }}.
    - expression: >-
        !variables.secret || request.operation != "UPDATE" ||
        variables.own || variables.forService || variables.consented{{ if $csr }} || variables.generated{{ end }}
      reason: Forbidden
      message: >-
        {{- if or $csr $services }}
        Gatehouse may update only Secrets that have and keep the label
        {{- if $csr }} quarks.cloudfoundry.org/secret-kind=generated{{ end }}{{ if and $csr $services }} or{{ end }}
        {{- if $services }} gatehouse.dev/service-secret or gatehouse.dev/issue=true{{ end }}{{ $orOwn }}.
        {{- else }}
        Gatehouse may update no Secret{{ $orOwn | replace ", or" " but" }}.
        {{- end }}
    - expression: >-
        !variables.secret || request.operation != "DELETE" ||
        variables.token{{ if $csr }} || oldObject.metadata.name.endsWith("-csr-private-key"){{ end }}
      reason: Forbidden
      message: >-
        Gatehouse may delete only Secrets labeled autocert.step.sm/token=true
        {{- if $csr }} or named *-csr-private-key{{ end }}.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gatehouse.clusterMetadata" . | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-pods
  labels:
    {{- include "gatehouse.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/status]
        operations: [UPDATE]
  matchConditions:
    {{- include "gatehouse.operatorOnly" . | nindent 4 }}
  variables:
    - name: ours
      expression: >-
        ["gatehouse.dev/certificate", "gatehouse.dev/last-failure", "gatehouse.dev/confirmed",
         "gatehouse.dev/has-certificate", "gatehouse.dev/renew"]
    # A replica may take another that does not answer out of the Service.
    - name: marksReplica
      expression: >-
        request.userInfo.username == "system:serviceaccount:" + request.namespace + ":" + object.spec.serviceAccountName &&
        {{ include "gatehouse.sameBut" (list "dyn(object).status" "dyn(oldObject).status" "conditions") }} &&
        object.status.?conditions.orValue([]).all(c,
          c in oldObject.status.?conditions.orValue([]) || c.type == "Ready" && c.status == "False")
    - name: pairs
      expression: >-
        [[object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})],
         [object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})]]
  validations:
    - expression: >-
        (object.status == oldObject.status || variables.marksReplica) &&
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
        variables.pairs.all(pair,
          pair[0].all(key, key in variables.ours || (key in pair[1] && pair[1][key] == pair[0][key])) &&
          pair[1].all(key, key in variables.ours || key in pair[0]))
      reason: Forbidden
      message: Gatehouse may change nothing on a pod but the record of its certificate.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-pods
  labels:
    {{- include "gatehouse.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}-pods
  validationActions: [Deny]
{{- end }}
