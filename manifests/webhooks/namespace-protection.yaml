apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: namespace-protection
webhooks:
  - name: namespaces.gatehouse.dev
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gatehouse, namespace: gatehouse, path: /validate/namespaces}
    failurePolicy: Fail
    matchPolicy: Equivalent
    sideEffects: None
    timeoutSeconds: 10
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [namespaces], scope: Cluster}
    namespaceSelector: {}
    objectSelector: {}
