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
  # Each namespace is one case. Its stock pod takes 20 ms for a token, with 16 running requests.
  - interval: 1m
    input_series:
      - {series: 'moetune_gpus_cap', values: 4x120}
      - {series: 'moetune_pod_setup{pod_namespace="beside", pod_name="a", workload="w", gpu="g", setup="stock"}', values: 1x120}
      - {series: 'vllm:num_requests_running{namespace="beside", pod="a"}', values: 16x120}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="beside", pod="a"}', values: 0+100x120}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="beside", pod="a"}', values: 0+2x120}
      - {series: 'moetune_pod_setup{pod_namespace="beside", pod_name="b", workload="w", gpu="g", setup="abc"}', values: 1x120}
      - {series: 'vllm:num_requests_running{namespace="beside", pod="b"}', values: 16x120}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="beside", pod="b"}', values: 0+100x120}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="beside", pod="b"}', values: 0+2.5x120}
      - {series: 'moetune_pod_setup{pod_namespace="after", pod_name="a", workload="w", gpu="g", setup="stock"}', values: 1x70 stale}
      - {series: 'vllm:num_requests_running{namespace="after", pod="a"}', values: 16x70 stale}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="after", pod="a"}', values: 0+100x70 stale}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="after", pod="a"}', values: 0+2x70 stale}
      - {series: 'moetune_pod_setup{pod_namespace="after", pod_name="b", workload="w", gpu="g", setup="abc"}', values: _x70 1x50}
      - {series: 'vllm:num_requests_running{namespace="after", pod="b"}', values: _x70 17x50}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="after", pod="b"}', values: _x70 0+100x50}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="after", pod="b"}', values: _x70 0+2.5x50}
      - {series: 'moetune_pod_setup{pod_namespace="busier", pod_name="a", workload="w", gpu="g", setup="stock"}', values: 1x120}
      - {series: 'vllm:num_requests_running{namespace="busier", pod="a"}', values: 16x120}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="busier", pod="a"}', values: 0+100x120}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="busier", pod="a"}', values: 0+2x120}
      - {series: 'moetune_pod_setup{pod_namespace="busier", pod_name="b", workload="w", gpu="g", setup="abc"}', values: 1x120}
      - {series: 'vllm:num_requests_running{namespace="busier", pod="b"}', values: 32x120}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="busier", pod="b"}', values: 0+100x120}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="busier", pod="b"}', values: 0+3x120}
      - {series: 'moetune_pod_setup{pod_namespace="faster", pod_name="a", workload="w", gpu="g", setup="stock"}', values: 1x120}
      - {series: 'vllm:num_requests_running{namespace="faster", pod="a"}', values: 16x120}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="faster", pod="a"}', values: 0+100x120}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="faster", pod="a"}', values: 0+2x120}
      - {series: 'moetune_pod_setup{pod_namespace="faster", pod_name="b", workload="w", gpu="g", setup="abc"}', values: 1x120}
      - {series: 'vllm:num_requests_running{namespace="faster", pod="b"}', values: 16x120}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="faster", pod="b"}', values: 0+100x120}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="faster", pod="b"}', values: 0+1.7x120}
      - {series: 'moetune_pod_setup{pod_namespace="alike", pod_name="a", workload="w", gpu="g", setup="stock"}', values: 1x120}
      - {series: 'vllm:num_requests_running{namespace="alike", pod="a"}', values: 16x120}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="alike", pod="a"}', values: 0+100x120}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="alike", pod="a"}', values: 0+2x120}
      - {series: 'moetune_pod_setup{pod_namespace="alike", pod_name="b", workload="w", gpu="g", setup="abc"}', values: 1x120}
      - {series: 'vllm:num_requests_running{namespace="alike", pod="b"}', values: 16x120}
      - {series: 'vllm:request_time_per_output_token_seconds_count{namespace="alike", pod="b"}', values: 0+100x120}
      - {series: 'vllm:request_time_per_output_token_seconds_sum{namespace="alike", pod="b"}', values: 0+2.1x120}
    promql_expr_test:
      - expr: count by (alertname, namespace, setup) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="MoetuneSetupSlower", namespace="beside", setup="abc"}', value: 1}
          - {labels: '{alertname="MoetuneSetupSlower", namespace="after", setup="abc"}', value: 1}
