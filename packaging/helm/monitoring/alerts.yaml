# Alert rules for Prometheus. docs/monitoring.md says what to do about each alert.
#
# Each broker, failover cluster or replicated group must be a job of its own, with "ferrymq" in its
# name. The Helm chart replaces the matcher on `job` with its release's job, so every selector must
# spell that matcher in the same way.
groups:
  - name: ferrymq-availability
    rules:
      - alert: FerryMQMissing
        expr: absent(up{job=~".*ferrymq.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            Prometheus has no FerryMQ target to scrape.

      - alert: FerryMQUnreachable
        expr: up{job=~".*ferrymq.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Prometheus cannot scrape {{ $labels.instance }} of {{ $labels.job }}.

      - alert: FerryMQNotServing
        expr: |-
          group by (job) (up{job=~".*ferrymq.*"})
          unless on (job) ferrymq_active{job=~".*ferrymq.*"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            No broker of {{ $labels.job }} is known to serve clients.

      - alert: FerryMQSettingsInvalid
        expr: ferrymq_settings_valid{job=~".*ferrymq.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} of {{ $labels.job }} has refused its settings file, and might not
            start again.

      - alert: FerryMQRestartNeeded
        expr: ferrymq_settings_restart_needed{job=~".*ferrymq.*"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} of {{ $labels.job }} has changed settings that need a restart.

      - alert: FerryMQRestarting
        expr: changes(ferrymq_start_time_seconds{job=~".*ferrymq.*"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} of {{ $labels.job }} has started {{ $value }} times in 30
            minutes.

      - alert: FerryMQCertificateExpiring
        expr: ferrymq_certificate_expiry_time_seconds{job=~".*ferrymq.*"} - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The certificate of {{ $labels.instance }} of {{ $labels.job }} is valid for less than 14
            more days.

      - alert: FerryMQFailedLogins
        expr: sum by (job) (rate(ferrymq_failed_logins_total{job=~".*ferrymq.*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            More than six logins a minute fail on {{ $labels.job }}.

  - name: ferrymq-resources
    rules:
      - alert: FerryMQProducersBlocked
        expr: avg_over_time(ferrymq_producers_blocked{job=~".*ferrymq.*"}[5m]) > 0.5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            Producers of {{ $labels.job }} wait for memory or disk space most of the time.

      - alert: FerryMQDiskFull
        expr: ferrymq_disk_short{job=~".*ferrymq.*"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The journal of {{ $labels.job }} has no room to grow.

      - alert: FerryMQMetadataNearLimit
        expr: |-
          ferrymq_metadata_used_bytes{job=~".*ferrymq.*"}
          / ferrymq_metadata_limit_bytes{job=~".*ferrymq.*"} > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} uses {{ $value | humanizePercentage }} of its metadata budget.

      - alert: FerryMQSlowDisk
        expr: |-
          rate(ferrymq_journal_sync_seconds_sum{job=~".*ferrymq.*"}[5m])
          / rate(ferrymq_journal_sync_seconds_count{job=~".*ferrymq.*"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            A sync of the journal of {{ $labels.job }} takes more than 100 ms on average.

      - alert: FerryMQDamagedMessages
        expr: ferrymq_damaged_messages{job=~".*ferrymq.*"} > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.job }} has set damaged messages aside.

  - name: ferrymq-messages
    rules:
      - alert: FerryMQQueueStalled
        expr: |-
          max by (job, queue) (
            ferrymq_queue_oldest_message_age_seconds{job=~".*ferrymq.*", queue!~"DLQ[.].*"}
          ) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A message has waited for more than 15 minutes in the queue {{ $labels.queue }} of
            {{ $labels.job }}.

      - alert: FerryMQSubscriptionStalled
        expr: |-
          max by (job, topic, subscription, client_id) (
            ferrymq_subscription_oldest_message_age_seconds{job=~".*ferrymq.*"}
          ) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A message has waited for more than 15 minutes in the subscription
            {{ $labels.subscription }} on {{ $labels.topic }} of {{ $labels.job }}.

      - alert: FerryMQDeadLetters
        expr: sum by (job) (increase(ferrymq_dead_lettered_total{job=~".*ferrymq.*"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} has dead-lettered messages in the last 15 minutes.

      - alert: FerryMQMessagesDropped
        expr: sum by (job) (increase(ferrymq_overflow_dropped_total{job=~".*ferrymq.*"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Full queues of {{ $labels.job }} have dropped messages in the last 15 minutes.

      - alert: FerryMQSendsRefused
        expr: sum by (job) (rate(ferrymq_refused_sends_total{job=~".*ferrymq.*"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} keeps refusing sends.

      - alert: FerryMQTransactionInDoubt
        expr: ferrymq_xa_oldest_in_doubt_seconds{job=~".*ferrymq.*"} > 600
        labels: {severity: warning}
        annotations:
          summary: >-
            An XA branch on {{ $labels.job }} has been in doubt for more than 10 minutes.

  - name: ferrymq-links
    rules:
      - alert: FerryMQReplicaUnreachable
        expr: |-
          max by (job, replica) (
            ferrymq_replica_reachable{job=~".*ferrymq.*"}
            and on (job, instance) ferrymq_active{job=~".*ferrymq.*"} == 1
          ) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The leader of {{ $labels.job }} cannot reach the replica {{ $labels.replica }}.

      - alert: FerryMQReplicaLagging
        expr: max by (job, replica) (ferrymq_replica_lag_entries{job=~".*ferrymq.*"}) > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The replica {{ $labels.replica }} of {{ $labels.job }} is more than 1,000 entries
            behind.

      - alert: FerryMQFrequentElections
        expr: max by (job) (increase(ferrymq_replica_elections_total{job=~".*ferrymq.*"}[15m])) > 6
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} has elected a leader more than six times in 15 minutes.

      - alert: FerryMQReplicaRepaired
        expr: ferrymq_replica_repairs_total{job=~".*ferrymq.*"} > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} of {{ $labels.job }} has replaced damaged files, so its disk may
            be failing.

      - alert: FerryMQBridgeDown
        expr: max by (job, bridge) (ferrymq_bridge_connected{job=~".*ferrymq.*"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The bridge {{ $labels.bridge }} of {{ $labels.job }} is not connected.

      - alert: FerryMQNodeUnlinked
        expr: max by (job, node) (ferrymq_node_linked{job=~".*ferrymq.*"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} has no link to the node {{ $labels.node }}.
