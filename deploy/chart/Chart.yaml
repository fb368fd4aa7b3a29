apiVersion: v2
name: unspool
description: Durable, resumable LLM streams on Redis.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
