apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: validating
webhooks:
  - name: internal-domain.gatehouse.dev
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gatehouse, namespace: gatehouse, path: /webhooks/admission/validate-internal-domain}
    failurePolicy: Fail
    matchPolicy: Equivalent
    sideEffects: None
    timeoutSeconds: 10
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [secrets], scope: Namespaced}
    # Gardener blocks a Shoot's hibernation and maintenance over a hook on Secrets that fails closed in kube-system.
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    # The label and the namespaces come from the config. The selector matches the old object or the
    # new one, so the hook also sees the label being added or removed.
    objectSelector: {}

  # Gives warnings only, so it fails open.
  - name: workloads.gatehouse.dev
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: gatehouse, namespace: gatehouse, path: /validate/workloads}
    failurePolicy: Ignore
    matchPolicy: Equivalent
    sideEffects: None
    timeoutSeconds: 3
    rules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [daemonsets, deployments, statefulsets], scope: Namespaced}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [cronjobs, jobs], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [replicationcontrollers, services], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
      - {apiGroups: [networking.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [ingresses], scope: Namespaced}
    namespaceSelector: {}
    objectSelector: {}
    matchConditions:
      # The mutator has already warned about a pod that it injected, and nobody reads the warnings
      # for a pod that a controller creates. A copy of a pod may have our volume and no annotation.
      - name: uses-our-annotations
        expression: >-
          request.kind.kind == 'Pod' && (has(object.metadata.ownerReferences) ||
            object.metadata.?annotations[?'autocert.step.sm/status'].hasValue()) ? false :
          object.spec.?volumes.orValue([]).exists(volume, volume.name.startsWith('gatehouse-certs') && has(volume.projected)) ||
          [object.metadata.?annotations,
           object.spec.?template.?metadata.?annotations,
           object.spec.?jobTemplate.?spec.?template.?metadata.?annotations
          ].exists(annotations, annotations.orValue({}).exists(key,
            key.startsWith('autocert.step.sm/') || key.startsWith('gatehouse.dev/')))
