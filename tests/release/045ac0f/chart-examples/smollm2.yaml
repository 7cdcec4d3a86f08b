# SmolLM2-135M-Instruct on CPUs. It needs no Secret.
model: HuggingFaceTB/SmolLM2-135M-Instruct
served_model_name: smollm2
engine:
  kv_cache_size: 1GiB
  swap_space: 512MiB
  max_num_seqs: 16
pools:
  cpu:
    device: cpu
    min_replicas: 1
    max_replicas: 4
    image: kvferry:0.1.0-cpu
    pod:
      resources:
        requests: {cpu: 2, memory: 5Gi}
        limits: {cpu: 2, memory: 5Gi}  # the engine takes its thread count from this limit
cache:
  host_size: 512MiB
