apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gatehouse.metadata" . | nindent 2 }}
data:
  {{- include "gatehouse.files" . | trim | nindent 2 }}
