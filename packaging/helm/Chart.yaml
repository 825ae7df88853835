apiVersion: v2
name: ferrymq
description: A message broker for AMQP 1.0, STOMP and OpenWire, alone or as a replicated group
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
