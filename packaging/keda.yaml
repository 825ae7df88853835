# Scales the Deployment order-worker with the backlog of the queue orders. It needs KEDA, and a
# Prometheus that scrapes the broker. docs/kubernetes.md explains it.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: order-worker
spec:
  scaleTargetRef:
    name: order-worker
  minReplicaCount: 0
  maxReplicaCount: 20
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Unacknowledged messages count, so that KEDA does not stop the workers that have them.
        # A queue that does not exist counts as empty, but only while a broker serves.
        query: |-
          max(
            ferrymq_queue_messages_ready{job="messaging/ferrymq", queue="orders"}
            + ferrymq_queue_messages_unacknowledged{job="messaging/ferrymq", queue="orders"}
          )
          or 0 * max(ferrymq_queues{job="messaging/ferrymq"})
        # The number of messages for each worker.
        threshold: "100"
        # While no broker serves, the result is empty. That must be an error, and not a backlog of 0.
        ignoreNullValues: "false"
