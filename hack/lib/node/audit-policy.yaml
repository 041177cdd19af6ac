# Shows which replica of the operator has written what only its leader should.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    users: ["system:serviceaccount:gatehouse:gatehouse"]
    verbs: [create, update, patch, delete]
    namespaces: [gatehouse, ""]
    resources:
      - {group: "", resources: [configmaps, secrets]}
      - {group: coordination.k8s.io}
      - {group: admissionregistration.k8s.io}
      - {group: certificates.k8s.io, resources: [clustertrustbundles]}
