apiVersion: v2
name: kvferry
description: A language-model server on KubeRay, with autoscaling pools of replicas that share one KV cache
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [llm, inference, ray, kuberay]
