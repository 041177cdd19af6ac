{{- /* Takes (list TARGET STATES). The alert's `namespace` is the certificate's, so that it can be routed to its team. */}}
{{- define "gatehouse.troubled" -}}
max by (namespace, job) (label_replace(gatehouse_troubled_certificates{ {{- first . }}, state=~"{{ last . }}"}, "namespace", "$1", "certificate_namespace", "(.+)")) > 0
{{- end }}

{{- if .Values.metrics.prometheusRule.enabled }}
{{- $name := include "gatehouse.fullname" . }}
{{- $config := include "gatehouse.config" . | fromYaml }}
{{- $ca := $config.ca | default dict }}
{{- $target := printf "namespace=%q, job=%q" .Release.Namespace $name }}

{{- /*
The operator's own certificates rotate with a third of their life left, so a quarter is overdue.
A supplied certificate's lifetime is unknown, and it gets a week.
*/}}
{{- $lifetimes := dict }}
{{- if $ca.vault }}
  {{- $_ := set $lifetimes "workload_issuer" ($ca.vault.lifetime | default "168h") }}
{{- else if $ca.imported }}
  {{- /* A quarter of this is 30 days, as a signing ceremony takes time to arrange. */}}
  {{- $_ := set $lifetimes "workload_issuer" "2880h" }}
{{- else if not (or $config.caUrl $ca.secretName) }}
  {{- $_ := set $lifetimes "workload_root" ($ca.rootLifetime | default "87600h") }}
  {{- $_ := set $lifetimes "workload_issuer" ($ca.intermediateLifetime | default "8760h") }}
{{- end }}
{{- if not .Values.webhooks.tlsSecretName }}
  {{- $_ := set $lifetimes "serving_root" ($ca.servingRootLifetime | default "87600h") }}
  {{- /* A leaf ends with its intermediate. */}}
  {{- $leaf := include "gatehouse.seconds" ($ca.servingCertLifetime | default "2160h") }}
  {{- $issuer := include "gatehouse.seconds" ($ca.intermediateLifetime | default "8760h") }}
  {{- $_ := set $lifetimes "serving_leaf" (printf "%ds" (min $leaf $issuer)) }}
{{- end -}}

apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gatehouse.labeledMetadata" (list . .Values.metrics.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    - name: {{ quote $name }}
      rules:
        - alert: GatehouseDown
          expr: absent(up{ {{- $target -}} } == 1)
          for: 5m
          labels:
            severity: critical
            namespace: {{ .Release.Namespace | quote }}
          annotations:
            summary: No Gatehouse replica answers.
            description: Annotated pods can't be created, and certificates are not renewed. Run `gatehouse status`.
        - alert: GatehouseNoLeader
          expr: max by (namespace, job) (gatehouse_leader{ {{- $target -}} }) == 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: No Gatehouse replica holds the Lease.
            description: Repair, rotation, token collection, CSRs, Secrets for Services and CA injection have stopped. The operator's log has the cause.
        - alert: GatehouseAdmissionErrors
          expr: >-
            sum by (namespace, job, hook) (rate(gatehouse_admissions_total{ {{- $target }}, outcome=~"error|rejected"}[5m]))
            / sum by (namespace, job, hook) (rate(gatehouse_admissions_total{ {{- $target -}} }[5m])) > 0.05
          for: 10m
          labels:
            severity: critical
          annotations:
            summary: Over 5% of requests to the {{ "{{ $labels.hook }}" }} hook end in an error.
            description: These are faults, or calls that lack the client certificate. Run `gatehouse status`.
        - alert: GatehouseAdmissionSlow
          expr: >-
            histogram_quantile(0.99, sum by (namespace, job, hook, le)
            (rate(gatehouse_admission_duration_seconds_bucket{ {{- $target -}} }[5m]))) > 1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Over 1% of requests to the {{ "{{ $labels.hook }}" }} hook take more than a second.
            description: Check the API server's latency and the operator's CPU.
        - alert: GatehouseIssuanceErrors
          expr: >-
            sum by (namespace, job) (rate(gatehouse_issuances_total{ {{- $target }}, outcome="error"}[5m]))
            / sum by (namespace, job) (rate(gatehouse_issuances_total{ {{- $target -}} }[5m])) > 0.05
          for: 10m
          labels:
            severity: critical
          annotations:
            summary: Over 5% of certificate requests end in an error.
            description: New pods wait, and running pods' certificates run down. The operator's log has the cause.
        - alert: GatehouseRenewalOverdue
          expr: {{ include "gatehouse.troubled" (list $target "overdue") }}
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: A pod's or a Secret's certificate is past three quarters of its life, and has not been renewed.
            description: Run `gatehouse list -n {{ "{{ $labels.namespace }}" }}` to find it, and for a pod `gatehouse status NAMESPACE/POD` for the cause.
        - alert: GatehousePodCertificateExpired
          expr: {{ include "gatehouse.troubled" (list $target "expired") }}
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: A running pod's or a Secret's certificate has expired.
            description: Run `gatehouse list -n {{ "{{ $labels.namespace }}" }} --expiring 0s` to find it, and for a pod `gatehouse status NAMESPACE/POD` for the cause.
        - alert: GatehouseCertificateUntrusted
          expr: {{ include "gatehouse.troubled" (list $target "untrusted") }}
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: A running pod's or a Secret's certificate is under a root that is no longer trusted.
            description: Its peers reject it. Run `gatehouse list -n {{ "{{ $labels.namespace }}" }}` to find it, and create the pod again.
        - alert: GatehouseCertificateFailing
          expr: {{ include "gatehouse.troubled" (list $target "failing|stale") }}
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: A pod or a Secret can't get its next certificate, or the current roots.
            description: Run `gatehouse list -n {{ "{{ $labels.namespace }}" }}`, which gives the cause.
        - alert: GatehouseCertificateNotServed
          expr: {{ include "gatehouse.troubled" (list $target "not_served") }}
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: An app serves another certificate than the one in its pod's files.
            description: It has not reloaded, and its certificate will expire. Run `gatehouse list -n {{ "{{ $labels.namespace }}" }}` to find it.
        - alert: GatehouseSupersededCertificate
          expr: sum by (namespace, job) (increase(gatehouse_superseded_certificates_total{ {{- $target -}} }[30m])) > 0
          labels:
            severity: warning
          annotations:
            summary: A pod's older certificate was presented for a renewal, so its key may have been copied.
            description: The Event SupersededCertificate names the pod, and the address that the request came from.
        - alert: GatehouseVaultProblem
          expr: max by (namespace, job, problem) (gatehouse_vault_problems{ {{- $target }}, problem!="revoked"}) > 0
          for: 3m
          labels:
            severity: warning
          annotations:
            summary: Vault can't renew the intermediate that signs ({{ "{{ $labels.problem }}" }}).
            description: Run `gatehouse status`. After a new root in Vault, `gatehouse ca rotate --within` hurries the change.
        - alert: GatehouseVaultRevocation
          expr: sum by (namespace, job) (increase(gatehouse_vault_revocations_total{ {{- $target -}} }[1h])) > 0
          labels:
            severity: warning
          annotations:
            summary: Vault has revoked the intermediate, and certificates move to a new one.
            description: Run `gatehouse status`, which names the pods that need a restart.
        - alert: GatehouseIntermediateAtRisk
          expr: >-
            max by (namespace, job) (gatehouse_vault_problems{ {{- $target }}, problem="revoked"}) > 0
            or (max by (namespace, job) (gatehouse_vault_problems{ {{- $target -}} }) > 0
            and min by (namespace, job) (gatehouse_ca_expiry_timestamp_seconds{ {{- $target }}, certificate="workload_issuer"})
            - time() < {{ div (include "gatehouse.seconds" (($ca.vault | default dict).lifetime | default "168h")) 4 }})
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: The intermediate from Vault is revoked or in the last quarter of its life, and there is no other.
            description: No certificate outlasts it, so all of them will expire at once. Run `gatehouse status`.
        - alert: GatehouseCertificateExpiring
          expr: >-
            {{- range $index, $certificate := list "workload_root" "workload_issuer" "serving_root" "serving_leaf" }}
            {{- $margin := 604800 }}
            {{- with get $lifetimes $certificate }}
              {{- $margin = div (include "gatehouse.seconds" .) 4 }}
            {{- end }}
            {{ if $index }}or {{ end }}min by (namespace, job, certificate)
            (gatehouse_ca_expiry_timestamp_seconds{ {{- $target }}, certificate="{{ $certificate }}"}) - time() < {{ $margin }}
            {{- end }}
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: The {{ "{{ $labels.certificate }}" }} certificate should have been replaced by now.
            description: If you supplied it, renew it. Otherwise `gatehouse status` shows where its rotation stands.
        - alert: GatehouseRotationHeldUp
          expr: max by (namespace, job, cause) (gatehouse_rotation_holdups{ {{- $target }}, cause!="secret"}) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: A root rotation can't go on ({{ "{{ $labels.cause }}" }}).
            description: Run `gatehouse status`, which names what it waits for.
        - alert: GatehouseRotationWaitsForSecret
          expr: max by (namespace, job) (gatehouse_rotation_holdups{ {{- $target }}, cause="secret"}) > 0
          for: 15m
          labels:
            severity: info
          annotations:
            summary: A root rotation takes longer than usual, because of a Secret's long-lived certificate.
            description: Run `gatehouse status`, which names the Secret and the end of the wait.
        - alert: GatehouseTrustBundleStale
          expr: max by (namespace, job) (gatehouse_trust_bundles{ {{- $target }}, state="stale"}) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: A namespace's trust bundle is not as Gatehouse publishes it.
            description: Its pods may miss a new root, and a rotation does not wait for them. Run `gatehouse status` to find it.
        - alert: GatehouseRegistrationContested
          expr: >-
            sum by (namespace, job, configuration)
            (increase(gatehouse_registration_repairs_total{ {{- $target -}} }[15m])) > 5
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Something keeps changing the webhook configuration {{ "{{ $labels.configuration }}" }}.
            description: If the platform adds namespaceSelector expressions, list their keys in config.registration.keepSelectorKeys.
{{- end }}
