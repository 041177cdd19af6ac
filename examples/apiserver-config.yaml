# Input for `gatehouse apiserver-config`. It has the API server present a client certificate to
# Gatehouse's webhooks, which is what `--client-ca` asks for.
enabledPlugins:
  - name: MutatingAdmissionWebhook
    kubeconfig: &credential
      apiVersion: v1
      kind: Config
      users:
        # The host and port that the API server calls.
        - name: gatehouse.gatehouse.svc:443
          user:
            client-certificate: /etc/kubernetes/pki/webhook-client.crt
            client-key: /etc/kubernetes/pki/webhook-client.key
  - name: ValidatingAdmissionWebhook
    kubeconfig: *credential
  - name: PodSecurity
    config:
      apiVersion: pod-security.admission.config.k8s.io/v1
      kind: PodSecurityConfiguration
      defaults:
        enforce: baseline
disabledPlugins:
  - AlwaysPullImages
