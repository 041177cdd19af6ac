apiVersion: v1
kind: Service
metadata:
  {{- include "gatehouse.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "gatehouse.selectorLabels" . | nindent 4 }}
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
