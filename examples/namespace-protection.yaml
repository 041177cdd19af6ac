# With `namespaceProtection.enabled=true`, `kubectl delete namespace` is denied for both of these.
apiVersion: v1
kind: Namespace
metadata:
  name: billing
  labels:
    gatehouse.dev/protected: "true"
---
# This one only while it holds the claim, and only with values-namespace-protection.yaml, which
# adds PersistentVolumeClaims to the protected kinds.
apiVersion: v1
kind: Namespace
metadata:
  name: archive
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ledgers
  namespace: archive
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
