groups:
  - name: moetune
    rules:
      - alert: MoetuneRestartFailed
        expr: moetune_job_condition{type="Ready", reason="RestartFailed"} == 1
        labels: {severity: critical}
        annotations:
          summary: A server did not come back from a restart, or restarts are not allowed.
          description: "See: kubectl moetune status -n {{ $labels.job_namespace }} {{ $labels.job_name }}"
      - alert: MoetuneJobStalled
        expr: moetune_job_condition{type="Stalled", status="True", reason!="RestartFailed"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A job cannot go on: {{ $labels.reason }}."
          description: "See: kubectl moetune status -n {{ $labels.job_namespace }} {{ $labels.job_name }}"
      - alert: MoetuneServerDiffers
        expr: moetune_server_pods{state="Differs"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A job's pods run other layers than it has tuned.
          description: "See: kubectl moetune status -n {{ $labels.job_namespace }} {{ $labels.job_name }}"
      - alert: MoetuneQueueStuck
        expr: sum(moetune_runs_waiting) > 0 unless sum(increase(moetune_runs_total[3h])) > 0
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: Tunings have waited for hours, and none has ended.
          description: "See which GPU pods cannot start: kubectl get mtj -A"
      - alert: MoetuneWebhookFailing
        expr: sum(increase(moetune_admissions_total{outcome="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Pods have started without their files, since the webhook failed on them.
          description: See the webhook's log.
      - alert: MoetuneControllerDown
        expr: absent(moetune_gpus_cap)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The controller reports no metrics.
          description: Servers go on, but nothing is tuned and no restart is watched over.
  # vLLM's own metrics need the labels namespace and pod, which the Prometheus Operator gives them.
  - name: moetune-setups
    rules:
      # 1 for each pod, with its running requests in the label load, in steps of 19%.
      - record: pod:moetune_load:info
        expr: |
          count_values by (namespace, pod, workload, gpu, setup) ("load", round(4 * log2(clamp_min(
            sum by (namespace, pod) (avg_over_time(vllm:num_requests_running[5m]))
            * on (namespace, pod) group_left (workload, gpu, setup) topk by (namespace, pod) (1,
              label_join(label_join(moetune_pod_setup, "namespace", "", "pod_namespace"), "pod", "", "pod_name")
            ), 1))))
      - record: setup_load:vllm_requests:rate5m
        expr: |
          sum by (namespace, workload, gpu, setup, load) (
            rate(vllm:request_time_per_output_token_seconds_count[5m])
            * on (namespace, pod) group_left (workload, gpu, setup, load) pod:moetune_load:info
          ) > 0.05
      - record: setup_load:vllm_time_per_output_token_seconds:rate5m
        expr: |
          sum by (namespace, workload, gpu, setup, load) (
            rate(vllm:request_time_per_output_token_seconds_sum[5m])
            * on (namespace, pod) group_left (workload, gpu, setup, load) pod:moetune_load:info
          ) and setup_load:vllm_requests:rate5m
      # Over a day, so that it outlasts the last stock pod of a rollout.
      - record: load:vllm_stock_time_per_output_token_seconds:mean1d
        expr: |
          sum_over_time(setup_load:vllm_time_per_output_token_seconds:rate5m{setup="stock"}[1d])
          / ignoring (setup) sum_over_time(setup_load:vllm_requests:rate5m{setup="stock"}[1d])
          and ignoring (setup) count_over_time(setup_load:vllm_requests:rate5m{setup="stock"}[1d]) >= 10
      - alert: MoetuneSetupSlower
        expr: |
          sum without (load) (
            sum_over_time(setup_load:vllm_time_per_output_token_seconds:rate5m{setup!="stock"}[30m])
            and ignoring (setup) load:vllm_stock_time_per_output_token_seconds:mean1d
          ) / sum without (load) (
            sum_over_time(setup_load:vllm_requests:rate5m{setup!="stock"}[30m])
            * ignoring (setup) group_left () load:vllm_stock_time_per_output_token_seconds:mean1d
          ) > 1.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.workload }} is slower with the set-up {{ $labels.setup }} than stock, at a similar load."
          description: "Compare them on moetune's dashboard. To take the set-up away, set apply.files: false in the server's job."
