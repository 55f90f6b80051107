# For `promtool test rules`. Each alert fires for its cause, and not for what is like it.
rule_files: [../../charts/moetune/files/alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - {series: 'moetune_gpus_cap', values: 4x80}
      - {series: 'moetune_runs_waiting', values: 2x80}
      - {series: 'moetune_runs_total{origin="tuned"}', values: 0+1x80}
      - {series: 'moetune_admissions_total{outcome="mounted"}', values: 0+1x80}
      - {series: 'moetune_server_pods{state="Confirmed"}', values: 1x80}
      - {series: 'moetune_job_condition{type="Stalled", status="False", reason="Tuning"}', values: 1x80}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 6h, exp_samples: []}
  - interval: 5m
    input_series:
      - {series: 'moetune_runs_waiting', values: 2x80}
      - {series: 'moetune_admissions_total{outcome="failed"}', values: 0+1x80}
      - {series: 'moetune_server_pods{state="Differs"}', values: 1x80}
      - {series: 'moetune_job_condition{type="Stalled", status="True", reason="NoGpuNode"}', values: 1x80}
      - {series: 'moetune_job_condition{type="Stalled", status="True", reason="RestartFailed"}', values: 1x80}
      - {series: 'moetune_job_condition{type="Ready", status="False", reason="RestartFailed"}', values: 1x80}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6h
        exp_samples:
          - {labels: '{alertname="MoetuneControllerDown"}', value: 1}
          - {labels: '{alertname="MoetuneJobStalled"}', value: 1}
          - {labels: '{alertname="MoetuneQueueStuck"}', value: 1}
          - {labels: '{alertname="MoetuneRestartFailed"}', value: 1}
          - {labels: '{alertname="MoetuneServerDiffers"}', value: 1}
          - {labels: '{alertname="MoetuneWebhookFailing"}', value: 1}
