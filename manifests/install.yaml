# Rendered from charts/gatehouse by hack/render-manifests. Change the chart, not this file.
#
# To use your own image, replace localhost/gatehouse. kustomize's "images" and "namespace" work too.
# "kubectl delete -f" on this file deletes the namespace too, and the CA in it.
apiVersion: v1
kind: Namespace
metadata:
  name: gatehouse
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  namespace: "gatehouse"
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  # Not minAvailable, which would block node drains when there is one replica.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: "gatehouse"
      app.kubernetes.io/instance: "gatehouse"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: "gatehouse"
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
---
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: "gatehouse"
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
data:
  config.yaml: |
    csr:
      enabled: true
      signers: []
    enrollment: tokenSecret
    internalDomain:
      dependents:
        group: core.gardener.cloud
        resource: shoots
      enabled: true
    namePolicy: strict
    namespaceProtection:
      kinds:
      - group: terraform.appvia.io
        resource: configurations
    tokenCollector:
      enabled: true
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
rules:
  # To know which namespaces are enabled.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # Certificates go only to live pods, and the leader watches for those whose renewal is overdue.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # To size the agent so that the namespace admits it.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  # To record on a pod what it was issued, and to ask it to renew. This subresource can't change a pod's spec.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # To report on pods and CSRs.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # To check the ServiceAccount token that a pod enrolls with.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # The trust bundle. Server-side apply names what it creates, so the name limits that too.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gatehouse-ca-bundle]
    verbs: [get, list, watch, create, patch]
  # The roots again, where the cluster serves this kind.
  - apiGroups: [certificates.k8s.io]
    resources: [clustertrustbundles]
    resourceNames: ["gatehouse.dev:workload:roots"]
    verbs: [get, list, watch, create, patch, delete]
  # To answer the kubelet. Any pod can ask for that way, whatever `enrollment` is.
  - apiGroups: [certificates.k8s.io]
    resources: [podcertificaterequests]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [podcertificaterequests/status]
    verbs: [patch]
  # The operator's own signer.
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [gatehouse.dev/workload]
    verbs: [attest, sign, approve]
  # No workload may have the Service address of the operator or of the API server.
  - apiGroups: [""]
    resources: [services]
    resourceNames: ["gatehouse", kubernetes]
    verbs: [get, list, watch]
  # Nor the API server's own addresses.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [get, list, watch]
  # To register and repair the pod mutator. Where owner references are enforced, setting one takes `delete`.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gatehouse-mutating]
    verbs: [get, list, watch, create, patch, update, delete]
  # To register and repair the validators.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [gatehouse-validating]
    verbs: [get, list, watch, create, patch, update, delete]
  # To remove the namespace protector when protection is turned off.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [gatehouse-namespace-protection]
    verbs: [get, list, watch, delete]
  # This role owns the webhook configurations, so that uninstalling removes them.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: ["gatehouse"]
    verbs: [get]
  # To see whether another installation with the same name is alive.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["gatehouse"]
    verbs: [get]
  # To hand a pod its one-time token, and to use the token up.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete]
  # To find the Services that ask for a Secret...
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  # ...and to keep those Secrets. Here and below, `update` is for an older release's replicas during an upgrade.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, update]
  # To collect expired token Secrets.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch, delete]
  # A namespace may hold only one internal-domain Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list]
  # The internal domain can't change while one of these depends on it.
  - apiGroups: ["core.gardener.cloud"]
    resources: ["shoots"]
    verbs: [list]
  # To find owned CSRs, and to remove them once delivered.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [get, list, watch, delete]
  # To record the decision and the certificate.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
    verbs: [patch, update]
  # To ask whether the requester could have written the Secret itself.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # To deliver the certificate, and to read and remove the key Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch, update, delete]
  # The delivered Secret's owner.
  - apiGroups: [quarks.cloudfoundry.org]
    resources: [quarkssecrets]
    verbs: [get]
---
# For people and accounts that ask for certificates by CSR. The chart binds it to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gatehouse-csr-requester
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
rules:
  # CSRs have no namespace, so a right to change or delete one would cover everybody's.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "gatehouse"
subjects:
  - kind: ServiceAccount
    namespace: "gatehouse"
    name: "gatehouse"
---
# To check a token's signature before its review. Some platforms refuse a role of ours that names the keys' URL.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gatehouse-issuer-discovery
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:service-account-issuer-discovery
subjects:
  - kind: ServiceAccount
    namespace: "gatehouse"
    name: "gatehouse"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: "gatehouse"
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
rules:
  # To start leader election. RBAC can't limit a plain create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # To take, renew and hand over the lead.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["gatehouse"]
    verbs: [get, update]
  # To store the operator's CAs at first start.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # To load and rotate them.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: ["gatehouse-ca","gatehouse-webhook-tls"]
    verbs: [get, list, watch, update]
  # A replica finds out which rollout it belongs to...
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  # ...and which is current, so that old and new replicas don't undo each other's webhooks or issuer.
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: ["gatehouse"]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: "gatehouse"
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "gatehouse"
subjects:
  - kind: ServiceAccount
    namespace: "gatehouse"
    name: "gatehouse"
---
apiVersion: v1
kind: Service
metadata:
  namespace: "gatehouse"
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
  ports:
    - name: webhooks
      port: 443
      targetPort: webhooks
    - name: authority
      port: 9000
      targetPort: authority
    - name: metrics
      port: 8080
      targetPort: metrics
---
apiVersion: apps/v1
kind: Deployment
metadata:
  namespace: "gatehouse"
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 2
  # A Service is routed a moment after its pods are ready, and `helm install --wait` should outlast that.
  minReadySeconds: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      # The webhooks fail closed, so a replica leaves only once its successor is ready.
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: "gatehouse"
      app.kubernetes.io/instance: "gatehouse"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gatehouse
        app.kubernetes.io/name: gatehouse
      annotations:
        checksum/config: "c4bca8945046e6a54520452dbf3f05e71ec359502a7fc6fb7c91396198f7aafe"
    spec:
      serviceAccountName: "gatehouse"
      # A Service's link variables could be taken for the operator's own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: "localhost/gatehouse:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - operator
            - --config=/etc/gatehouse/config.yaml
            - --service-name=gatehouse
            - --service-port=443
            - --webhooks-port=10250
            - --authority-port=9000
            - --metrics-port=8080
            - --agent-pull-policy=IfNotPresent
            - --enable-namespace-protection=false
            - --enable-webhooks-registration=true
            - --owner-cluster-role=gatehouse
            - --monitored-id=default
            - --log-level=info
          # The operator reads its namespace and the agent's image from its own pod, where kustomize rewrites them.
          env:
            - name: GATEHOUSE_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          ports:
            - name: webhooks
              containerPort: 10250
            - name: authority
              containerPort: 9000
            - name: metrics
              containerPort: 8080
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 100m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          # Whole folders only: a file mounted by subPath never sees an update.
          volumeMounts:
            - name: config
              mountPath: /etc/gatehouse
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: "gatehouse"
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: "gatehouse"
              app.kubernetes.io/instance: "gatehouse"
          matchLabelKeys: [pod-template-hash]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gatehouse-webhooks
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: operator-only
      expression: >-
        has(request.userInfo.username) &&
        request.userInfo.username.matches("^system:serviceaccount:[^:]+:gatehouse$") && authorizer.group("").resource("pods").subresource("status").check("patch").allowed()
    - name: its-own
      expression: >-
        object.metadata.name in (request.resource.resource == "mutatingwebhookconfigurations" ?
        ["gatehouse-mutating"] : ["gatehouse-validating", "gatehouse-namespace-protection"])
  variables:
    # Hooks that a person has edited, with repair paused, stay as they are when the operator annotates them.
    - name: hooks
      expression: >-
        oldObject != null && dyn(oldObject).?webhooks == dyn(object).?webhooks ? [] : dyn(object).?webhooks.orValue([])
    - name: home
      expression: request.userInfo.username.split(":")[2]
    - name: shipped
      expression: >-
        {
          "pods.gatehouse.dev": {
            "configuration": ["gatehouse-mutating"], "path": ["/mutate"],
            "apiGroups": [""], "operations": ["CREATE"], "resources": ["pods"]},
          "workloads.gatehouse.dev": {
            "configuration": ["gatehouse-validating"], "path": ["/validate/workloads"],
            "apiGroups": ["", "apps", "batch", "networking.k8s.io"], "operations": ["CREATE", "UPDATE"],
            "resources": ["cronjobs", "daemonsets", "deployments", "ingresses", "jobs", "pods", "replicationcontrollers", "services", "statefulsets"]},
          "internal-domain.gatehouse.dev": {
            "configuration": ["gatehouse-validating"], "path": ["/webhooks/admission/validate-internal-domain"],
            "apiGroups": [""], "operations": ["CREATE", "UPDATE", "DELETE"], "resources": ["secrets"]},
          "namespaces.gatehouse.dev": {
            "configuration": ["gatehouse-namespace-protection"], "path": ["/validate/namespaces"],
            "apiGroups": [""], "operations": ["DELETE"], "resources": ["namespaces"]}
        }
  validations:
    - expression: >-
        variables.hooks.all(h, h.name in variables.shipped && object.metadata.name in variables.shipped[h.name].configuration &&
        h.?rules.orValue([]).all(rule, ["apiGroups", "operations", "resources"].all(field,
          rule[field].all(item, item in variables.shipped[h.name][field]))))
      reason: Forbidden
      message: Gatehouse's hooks may have only the names and rules that it ships with.
    - expression: >-
        variables.hooks.all(h, h.name in variables.shipped && variables.shipped[h.name].path.exists(path,
          has(h.clientConfig.service) ?
          h.clientConfig.service.namespace == variables.home && h.clientConfig.service.name == "gatehouse" &&
          h.clientConfig.service.port == 443 && h.clientConfig.service.?path.orValue("") == path :
          false))
      reason: Forbidden
      message: Gatehouse's hooks may call only its own Service, or the --webhook-url in the chart's extraArgs.
    - expression: >-
        variables.hooks.all(h, h.name != "pods.gatehouse.dev" ||
        (h.namespaceSelector.?matchLabels[?"autocert.step.sm"].orValue("") == "enabled" &&
        h.?matchConditions.orValue([]).exists(c, c.expression in ["(object.metadata.?annotations[?'autocert.step.sm/name'].orValue('') != '' || !(object.metadata.?annotations[?'gatehouse.dev/trust-only'].orValue('') in ['', 'false']) || object.spec.?volumes.orValue([]).exists(volume, volume.name.startsWith('gatehouse-enrolment'))) && !object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()", "object.metadata.?annotations[?'autocert.step.sm/name'].orValue('') != '' && !('kubernetes.io/config.mirror' in object.metadata.annotations)"]) &&
        h.namespaceSelector.?matchExpressions.orValue([]).exists(e, e.key == "kubernetes.io/metadata.name" &&
          e.operator == "NotIn" && "kube-system" in e.values && variables.home in e.values))) &&
        variables.hooks.all(h, h.name != "internal-domain.gatehouse.dev" ||
        (h.objectSelector.?matchLabels[?"gardener.cloud/role"].orValue("") ==
          "internal-domain" &&
        h.?matchConditions.orValue([]).exists(c, c.expression ==
          "request.namespace == 'garden' || request.namespace.startsWith('seed-')")))
      reason: Forbidden
      message: Gatehouse's hooks may select no more than they ship with.
    - expression: variables.hooks.all(h, h.name != "workloads.gatehouse.dev" || h.failurePolicy == "Ignore")
      reason: Forbidden
      message: Gatehouse's hook on workloads must fail open.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets, configmaps]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: operator-only
      expression: >-
        has(request.userInfo.username) &&
        request.userInfo.username.matches("^system:serviceaccount:[^:]+:gatehouse$") && authorizer.group("").resource("pods").subresource("status").check("patch").allowed()
  variables:
    - name: target
      expression: 'request.operation == "DELETE" ? oldObject : object'
    - name: secret
      expression: request.resource.resource == "secrets"
    - name: own
      expression: >-
        request.namespace == request.userInfo.username.split(":")[2] &&
        variables.target.metadata.name in ["gatehouse-ca","gatehouse-webhook-tls"]
    - name: token
      expression: variables.target.metadata.?labels[?"autocert.step.sm/token"].orValue("") == "true"
    # The old object counts too, or any Secret could be taken over by adding the label.
    - name: generated
      expression: >-
        [object, oldObject].all(o, o == null ||
        o.metadata.?labels[?"quarks.cloudfoundry.org/secret-kind"].orValue("") == "generated")
    # The operator's Secrets for Services. A Secret's type can't change, so only the label is checked on both.
    - name: forService
      expression: >-
        variables.secret && dyn(variables.target).type == "kubernetes.io/tls" &&
        [object, oldObject].all(o, o == null || o.metadata.?labels[?"gatehouse.dev/service-secret"].hasValue())
    # The label is the owner's consent, so it must have been there before.
    - name: consented
      expression: >-
        variables.secret && request.operation == "UPDATE" && dyn(object).type in ["Opaque", "kubernetes.io/tls"] &&
        [object, oldObject].all(o, o.metadata.?labels[?"gatehouse.dev/issue"].orValue("") == "true")
  validations:
    - expression: variables.secret || variables.target.metadata.name == "gatehouse-ca-bundle"
      reason: Forbidden
      message: Gatehouse may write no ConfigMap but gatehouse-ca-bundle.
    # A Secret of type service-account-token would be filled with another account's credential.
    - expression: '!variables.secret || request.operation == "DELETE" || variables.forService || variables.consented || dyn(object).type == "Opaque"'
      reason: Forbidden
      message: Gatehouse may write only Secrets of type Opaque, and TLS Secrets that have and keep the label gatehouse.dev/service-secret or gatehouse.dev/issue=true.
    - expression: >-
        !variables.secret || request.operation != "CREATE" ||
        variables.own || variables.forService || variables.token || variables.generated
      reason: Forbidden
      message: >-
        Gatehouse may create only Secrets labeled autocert.step.sm/token=true or quarks.cloudfoundry.org/secret-kind=generated or gatehouse.dev/service-secret, or its own (gatehouse-ca and gatehouse-webhook-tls in its namespace).
    - expression: >-
        !variables.secret || request.operation != "UPDATE" ||
        variables.own || variables.forService || variables.consented || variables.generated
      reason: Forbidden
      message: >-
        Gatehouse may update only Secrets that have and keep the label quarks.cloudfoundry.org/secret-kind=generated or gatehouse.dev/service-secret or gatehouse.dev/issue=true, or its own (gatehouse-ca and gatehouse-webhook-tls in its namespace).
    - expression: >-
        !variables.secret || request.operation != "DELETE" ||
        variables.token || oldObject.metadata.name.endsWith("-csr-private-key")
      reason: Forbidden
      message: >-
        Gatehouse may delete only Secrets labeled autocert.step.sm/token=true or named *-csr-private-key.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gatehouse-pods
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/status]
        operations: [UPDATE]
  matchConditions:
    - name: operator-only
      expression: >-
        has(request.userInfo.username) &&
        request.userInfo.username.matches("^system:serviceaccount:[^:]+:gatehouse$") && authorizer.group("").resource("pods").subresource("status").check("patch").allowed()
  variables:
    - name: ours
      expression: >-
        ["gatehouse.dev/certificate", "gatehouse.dev/last-failure", "gatehouse.dev/confirmed",
         "gatehouse.dev/has-certificate", "gatehouse.dev/renew"]
    # A replica may take another that does not answer out of the Service.
    - name: marksReplica
      expression: >-
        request.userInfo.username == "system:serviceaccount:" + request.namespace + ":" + object.spec.serviceAccountName &&
        dyn(object).status.all(k, k == "conditions" || (k in dyn(oldObject).status && dyn(object).status[k] == dyn(oldObject).status[k])) && dyn(oldObject).status.all(k, k == "conditions" || k in dyn(object).status) &&
        object.status.?conditions.orValue([]).all(c,
          c in oldObject.status.?conditions.orValue([]) || c.type == "Ready" && c.status == "False")
    - name: pairs
      expression: >-
        [[object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})],
         [object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})]]
  validations:
    - expression: >-
        (object.status == oldObject.status || variables.marksReplica) &&
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
        variables.pairs.all(pair,
          pair[0].all(key, key in variables.ours || (key in pair[1] && pair[1][key] == pair[0][key])) &&
          pair[1].all(key, key in variables.ours || key in pair[0]))
      reason: Forbidden
      message: Gatehouse may change nothing on a pod but the record of its certificate.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gatehouse-webhooks
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: gatehouse-webhooks
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gatehouse"
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: "gatehouse"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gatehouse-pods
  labels:
    app.kubernetes.io/name: "gatehouse"
    app.kubernetes.io/instance: "gatehouse"
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: gatehouse-pods
  validationActions: [Deny]
