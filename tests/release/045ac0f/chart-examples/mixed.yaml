# Mistral-7B on EKS. GPUs and Inferentia2 share the load and the cache, and CPUs take what overflows.
#   kubectl create secret generic hf-token --from-literal=token="$HF_TOKEN"
#   kubectl create secret generic api-key --from-literal=key="$(openssl rand -hex 24)"
model: mistralai/Mistral-7B-Instruct-v0.3
served_model_name: mistral7b
engine:
  max_model_len: 4096
pools:
  gpu:
    device: cuda
    max_num_seqs: 32
    weight: 2
    min_replicas: 1
    max_replicas: 4
    image: kvferry:0.1.0-cuda
    pod:
      resources:
        requests: {cpu: 6, memory: 40Gi, ephemeral-storage: 80Gi}
        limits: {memory: 40Gi}
      nodeSelector: {node.kubernetes.io/instance-type: g6e.2xlarge}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  neuron:
    device: neuron
    tensor_parallel_size: 2
    max_num_seqs: 8
    kv_cache_size: 4GiB
    min_replicas: 1
    max_replicas: 4
    image: kvferry:0.1.0-neuron
    pod:
      resources:
        requests: {cpu: 16, memory: 96Gi, ephemeral-storage: 80Gi}
        limits: {memory: 96Gi, aws.amazon.com/neuron: 1}  # a whole chip, whose two cores are the two ranks
      nodeSelector: {node.kubernetes.io/instance-type: inf2.8xlarge}
      tolerations:
        - {key: aws.amazon.com/neuron, operator: Exists, effect: NoSchedule}
  cpu:
    device: cpu
    overflow: true
    max_num_seqs: 8
    kv_cache_size: 8GiB
    min_replicas: 0
    max_replicas: 2
    image: kvferry:0.1.0-cpu
    pod:
      resources:
        requests: {cpu: 30, memory: 48Gi, ephemeral-storage: 80Gi}
        limits: {cpu: 30, memory: 48Gi}
      nodeSelector: {node.kubernetes.io/instance-type: c7i.8xlarge}
cache:
  host_size: 16GiB
  disk_dir: /kv
  disk_size: 50GiB
frontend_replicas: 2
secrets:
  hubToken: {name: hf-token}
  apiKey: {name: api-key}
