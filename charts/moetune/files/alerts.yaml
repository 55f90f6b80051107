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
