apiVersion: v2
name: unspool
description: Durable, resumable LLM streams on Redis.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
