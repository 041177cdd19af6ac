# promtool tests of the alert rules, for the release gatehouse in the namespace gatehouse.
# hack/check-chart renders rules.yaml and runs them.
rule_files: [rules.yaml]
tests:
  - name: a healthy installation raises nothing, with one replica down and with denials
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x60
      - series: up{namespace="gatehouse", job="gatehouse", pod="b"}
        values: 0x60
      - series: gatehouse_leader{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x60
      - series: gatehouse_admissions_total{namespace="gatehouse", job="gatehouse", hook="pods", outcome="denied"}
        values: 0+10x60
      - series: gatehouse_issuances_total{namespace="gatehouse", job="gatehouse", credential="token", outcome="refused"}
        values: 0+10x60
      - series: gatehouse_pod_certificates{namespace="gatehouse", job="gatehouse", state="valid"}
        values: 100x60
      - series: gatehouse_trust_bundles{namespace="gatehouse", job="gatehouse", state="current"}
        values: 10x60
      # A renewal that is late for three minutes.
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="pod", state="overdue", certificate_namespace="shop"}
        values: 0x30 1x2 0x27
      # 29 of 90 days left: rotation has only just become due.
      - series: gatehouse_ca_expiry_timestamp_seconds{namespace="gatehouse", job="gatehouse", certificate="serving_leaf"}
        values: 2505600x60
    promql_expr_test:
      - expr: ALERTS
        eval_time: 45m
        exp_samples: []

  - name: another installation does not hide an outage
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 0x10
      - series: up{namespace="other", job="gatehouse", pod="a"}
        values: 1x10
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="GatehouseDown", namespace="gatehouse"}', value: 1}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x60
      - series: gatehouse_leader{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 0x60
      - series: gatehouse_admissions_total{namespace="gatehouse", job="gatehouse", hook="pods", outcome="patched"}
        values: 0+9x60
      - series: gatehouse_admissions_total{namespace="gatehouse", job="gatehouse", hook="pods", outcome="error"}
        values: 0+1x60
      - series: gatehouse_admission_duration_seconds_bucket{namespace="gatehouse", job="gatehouse", hook="pods", le="1"}
        values: 0+9x60
      - series: gatehouse_admission_duration_seconds_bucket{namespace="gatehouse", job="gatehouse", hook="pods", le="5"}
        values: 0+10x60
      - series: gatehouse_admission_duration_seconds_bucket{namespace="gatehouse", job="gatehouse", hook="pods", le="+Inf"}
        values: 0+10x60
      - series: gatehouse_issuances_total{namespace="gatehouse", job="gatehouse", credential="token", outcome="error"}
        values: 0+1x60
      - series: gatehouse_registration_repairs_total{namespace="gatehouse", job="gatehouse", configuration="gatehouse-mutating"}
        values: 0+1x60
      # 29 days left is overdue for the one-year issuer.
      - series: gatehouse_ca_expiry_timestamp_seconds{namespace="gatehouse", job="gatehouse", certificate="workload_issuer"}
        values: 2505600x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="GatehouseNoLeader"}', value: 1}
          - {labels: '{alertname="GatehouseAdmissionErrors"}', value: 1}
          - {labels: '{alertname="GatehouseAdmissionSlow"}', value: 1}
          - {labels: '{alertname="GatehouseIssuanceErrors"}', value: 1}
          - {labels: '{alertname="GatehouseCertificateExpiring"}', value: 1}
          - {labels: '{alertname="GatehouseRegistrationContested"}', value: 1}

  - name: a Service's Secret that is not renewed raises the same warning
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x20
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="pod", state="overdue", certificate_namespace="shop"}
        values: 0x20
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="secret", state="overdue", certificate_namespace="shop"}
        values: 1x20
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="GatehouseRenewalOverdue", severity="warning"}', value: 1}

  - name: each team gets its own alert, and the operator's namespace gets those past the limit
    interval: 1m
    input_series:
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="pod", state="expired", certificate_namespace="shop"}
        values: 1x10
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="secret", state="expired", certificate_namespace="billing"}
        values: 1x10
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="pod", state="expired"}
        values: 1x10
    promql_expr_test:
      - expr: count by (namespace) (ALERTS{alertname="GatehousePodCertificateExpired", alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{namespace="shop"}', value: 1}
          - {labels: '{namespace="billing"}', value: 1}
          - {labels: '{namespace="gatehouse"}', value: 1}

  - name: a pod whose requests never arrive raises a warning first, and a critical alert when it expires
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x60
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="pod", state="overdue", certificate_namespace="shop"}
        values: 0x9 1x29 0x20
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="pod", state="expired", certificate_namespace="shop"}
        values: 0x39 1x20
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="GatehouseRenewalOverdue", severity="warning"}', value: 1}
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 42m
        exp_samples:
          - {labels: '{alertname="GatehousePodCertificateExpired", severity="critical"}', value: 1}

  - name: a certificate that was cut off is critical, and a Secret that can't be written is a warning
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x20
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="pod", state="untrusted", certificate_namespace="shop"}
        values: 1x20
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="secret", state="stale", certificate_namespace="shop"}
        values: 1x20
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="GatehouseCertificateUntrusted", severity="critical"}', value: 1}
          - {labels: '{alertname="GatehouseCertificateFailing", severity="warning"}', value: 1}

  - name: what holds up a rotation raises an alert, unless it passes within minutes
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x20
      - series: gatehouse_rotation_holdups{namespace="gatehouse", job="gatehouse", cause="trust_bundle"}
        values: 5000 40 stale
      - series: gatehouse_rotation_holdups{namespace="gatehouse", job="gatehouse", cause="ca_bundle"}
        values: 1x20
      - series: gatehouse_rotation_holdups{namespace="gatehouse", job="gatehouse", cause="secret"}
        values: 1x20
      - series: gatehouse_trust_bundles{namespace="gatehouse", job="gatehouse", state="stale"}
        values: 1x20
    promql_expr_test:
      - expr: count by (alertname, severity, cause) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="GatehouseRotationHeldUp", severity="warning", cause="ca_bundle"}', value: 1}
          - {labels: '{alertname="GatehouseRotationWaitsForSecret", severity="info"}', value: 1}
          - {labels: '{alertname="GatehouseTrustBundleStale", severity="warning"}', value: 1}

  - name: an app that does not reload, a copied key and a revocation each raise a warning
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x20
      - series: gatehouse_troubled_certificates{namespace="gatehouse", job="gatehouse", kind="pod", state="not_served", certificate_namespace="shop"}
        values: 1x20
      - series: gatehouse_superseded_certificates_total{namespace="gatehouse", job="gatehouse"}
        values: 0x4 1x15
      - series: gatehouse_vault_revocations_total{namespace="gatehouse", job="gatehouse"}
        values: 0x4 1x15
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="GatehouseCertificateNotServed", severity="warning"}', value: 1}
          - {labels: '{alertname="GatehouseSupersededCertificate", severity="warning"}', value: 1}
          - {labels: '{alertname="GatehouseVaultRevocation", severity="warning"}', value: 1}

  - name: an outage of Vault is a warning, and turns critical 42 hours before the intermediate expires
    interval: 1m
    input_series:
      - series: gatehouse_vault_problems{namespace="gatehouse", job="gatehouse", problem="unavailable"}
        values: 1x70
      # 43 hours
      - series: gatehouse_ca_expiry_timestamp_seconds{namespace="gatehouse", job="gatehouse", certificate="workload_issuer"}
        values: 154800x70
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing", alertname=~".*(Vault|Intermediate).*"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="GatehouseVaultProblem", severity="warning"}', value: 1}
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing", alertname=~".*(Vault|Intermediate).*"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="GatehouseVaultProblem", severity="warning"}', value: 1}
          - {labels: '{alertname="GatehouseIntermediateAtRisk", severity="critical"}', value: 1}

  - name: a revoked intermediate that has no successor is critical at once
    interval: 1m
    input_series:
      - series: up{namespace="gatehouse", job="gatehouse", pod="a"}
        values: 1x10
      - series: gatehouse_vault_problems{namespace="gatehouse", job="gatehouse", problem="revoked"}
        values: 1x10
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="GatehouseIntermediateAtRisk", severity="critical"}', value: 1}
