# Has an existing step-ca issue the certificates. First, in the release's namespace:
#
#   kubectl create configmap step-ca-root --from-file=root_ca.crt
#   kubectl create secret generic step-ca-password --from-file=password
config:
  caUrl: https://ca.step.svc.cluster.local
stepCA:
  rootConfigMap:
    name: step-ca-root
    key: root_ca.crt
  passwordSecret:
    name: step-ca-password
    key: password
  # A JWK provisioner. Add its kid if several share the name.
  provisioner:
    name: autocert
