{{- /* Renders nothing. These are the checks that the schema can't make, or can't explain. */}}
{{- $config := include "gatehouse.config" . | fromYaml }}
{{- $step := .Values.stepCA }}

{{- if $config.caUrl }}
  {{- if not (or $step.root $step.rootConfigMap.name) }}
    {{- fail "config.caUrl needs step-ca's root certificate. Set stepCA.root to its PEM text, or stepCA.rootConfigMap.name to a ConfigMap that holds it." }}
  {{- end }}
  {{- if and $step.root $step.rootConfigMap.name }}
    {{- fail "stepCA.root and stepCA.rootConfigMap.name both give step-ca's root certificate. Keep one." }}
  {{- end }}
  {{- if not $step.passwordSecret.name }}
    {{- fail "config.caUrl needs the provisioner's password. Set stepCA.passwordSecret.name to a Secret in the release's namespace that holds it." }}
  {{- end }}
  {{- $extras := list .Values.extraEnv .Values.extraArgs | toJson }}
  {{- if not (or $step.provisioner.name $step.provisioner.kid (regexMatch "PROVISIONER_|--provisioner-" $extras)) }}
    {{- fail "config.caUrl needs a provisioner. Set stepCA.provisioner.name, or stepCA.provisioner.kid." }}
  {{- end }}
{{- else if or $step.root $step.rootConfigMap.name $step.passwordSecret.name $step.provisioner.name $step.provisioner.kid }}
  {{- fail "stepCA is set but config.caUrl is not, so the built-in CA would issue the certificates. Set config.caUrl, or remove stepCA." }}
{{- end }}

{{- $ca := $config.ca | default dict }}
{{- if gt (compact (list $config.caUrl $ca.secretName $ca.vault $ca.imported) | len) 1 }}
  {{- fail "config.caUrl, config.ca.secretName, config.ca.vault and config.ca.imported each name an issuer. Keep only the new one: the old one goes on signing until the new root is everywhere." }}
{{- end }}

{{- $open := or (eq (toString $config.namePolicy) "open") (eq (toString $config.restrictCertificatesToNamespace) "false") }}
{{- if and ($config.caInjection).enabled $open }}
  {{- fail "config.caInjection needs a name policy: under `namePolicy: open`, any pod could get a webhook's name and pose as it. Set config.namePolicy to strict." }}
{{- end }}

{{- $pems := dict "stepCA.root" $step.root "webhooks.clientCA" .Values.webhooks.clientCA "config.ca.vault.caBundle" (($ca.vault).caBundle | default "") }}
{{- range $index, $pem := ($config.trust).additionalRoots }}
  {{- $_ := set $pems (printf "config.trust.additionalRoots[%d]" $index) $pem }}
{{- end }}
{{- range $key, $pem := $pems }}
  {{- if contains "PRIVATE KEY-----" $pem }}
    {{- fail (printf "%s holds a private key, and would be stored in a ConfigMap. Give only the certificate." $key) }}
  {{- end }}
  {{- if and $pem (not (regexMatch "-----BEGIN (TRUSTED )?CERTIFICATE-----" $pem)) }}
    {{- fail (printf "%s is not a PEM certificate. Give the file's text, for example with --set-file %s=ca.crt." $key $key) }}
  {{- end }}
{{- end }}

{{- range $config.csr.signers }}
  {{- if hasPrefix "kubernetes.io/" (lower .) }}
    {{- fail (printf "config.csr.signers lists %q. A certificate from a kubernetes.io signer can be a credential for the cluster, so these are never approved. Remove it." .) }}
  {{- end }}
  {{- if contains "*" . }}
    {{- fail (printf "config.csr.signers lists the wildcard %q. Name each signer in full." .) }}
  {{- end }}
{{- end }}

{{- /* Only a real cluster lists kinds, so `helm template` is not held to this. */}}
{{- $apis := .Capabilities.APIVersions }}
{{- if and (eq $config.enrollment "podCertificate") ($apis.Has "v1/Pod") }}
  {{- $served := false }}
  {{- range list "v1" "v1beta1" "v1alpha1" }}
    {{- $served = or $served ($apis.Has (printf "certificates.k8s.io/%s/PodCertificateRequest" .)) }}
  {{- end }}
  {{- if not $served }}
    {{- fail "config.enrollment is podCertificate, but this cluster does not serve PodCertificateRequests. They need Kubernetes 1.37, or 1.34 and later with the feature gate PodCertificateRequest. Set it to auto, which uses them once they are there." }}
  {{- end }}
{{- end }}

{{- $ports := include "gatehouse.ports" . | fromYaml }}
{{- if or (ne (values $ports | uniq | len) 3) (has 443 (list (int $ports.authority) (int $ports.metrics))) }}
  {{- fail "The three ports must differ, and only ports.webhooks may be 443, which the Service uses for it." }}
{{- end }}
{{- if and .Values.hostNetwork (eq (int $ports.webhooks) 10250) }}
  {{- fail "With hostNetwork, the kubelet holds port 10250. Set ports.webhooks to a port that is free on the nodes." }}
{{- end }}
