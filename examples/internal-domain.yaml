# Gardener's internal-domain Secret. Once it exists, a second one in this namespace is denied, and
# while any Shoot exists it can't be deleted, lose its label or change its domain.
apiVersion: v1
kind: Namespace
metadata:
  name: garden
---
apiVersion: v1
kind: Secret
metadata:
  name: internal-domain
  namespace: garden
  labels:
    gardener.cloud/role: internal-domain
  annotations:
    dns.gardener.cloud/domain: internal.example.com
    dns.gardener.cloud/provider: aws-route53
