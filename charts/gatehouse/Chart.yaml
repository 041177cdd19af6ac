apiVersion: v2
name: gatehouse
description: Gives pods short-lived TLS certificates and guards what must not be deleted
type: application
version: 0.2.0
appVersion: 0.2.0
# The -0 admits providers' versions, such as v1.30.2-eks-1.
kubeVersion: ">=1.30.0-0"
keywords: [tls, certificates, admission, operator]
