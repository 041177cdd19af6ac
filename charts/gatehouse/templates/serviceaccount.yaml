apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gatehouse.metadata" . | nindent 2 }}
