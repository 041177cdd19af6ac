{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gatehouse.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gatehouse.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range list "webhooks" "authority" "metrics" }}
    - ports:
        - port: {{ . }}
      {{- with get $.Values.networkPolicy (printf "%sFrom" .) }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    # The replicas probe each other.
    - ports:
        - port: metrics
      from:
        - podSelector:
            matchLabels:
              {{- include "gatehouse.selectorLabels" . | nindent 14 }}
    # For `helm test`.
    - ports:
        - port: authority
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: {{ include "gatehouse.fullname" . }}-test
{{- end }}
