# A Secret that asks for its own certificate. It has no `type` and no `data`, so an apply never undoes what Gatehouse
# writes. See docs/tasks/service-secrets.md.
apiVersion: v1
kind: Secret
metadata:
  name: web-tls
  namespace: shop
  labels:
    gatehouse.dev/issue: "true"
  annotations:
    autocert.step.sm/sans: web.shop.svc, web.shop.svc.cluster.local
