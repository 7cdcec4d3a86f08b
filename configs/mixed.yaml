# One model on GPUs and NeuronCores, with CPUs for the overflow. The pools share one cache, and a stream can move
# between any two. The Neuron nodes need the SDK's environment: see docs/neuron.md.
# The model is gated: accept its licence on Hugging Face, and set HF_TOKEN.
http_options: {host: 127.0.0.1, port: 8000}
grpc_options: {port: 9000, grpc_servicer_functions: [kvferry.deployments.grpc.service.add_to_server]}

# Serve's fast path: without it a streamed token costs several times the CPU.
controller_options:
  runtime_env:
    env_vars: &fast
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "0"
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n    no option splice-request"  # or HAProxy misses hang-ups
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "604800"  # or a proxy's reload cuts streams after 120 s
      RAY_SERVE_PORT_QUARANTINE_S: "150"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "0.2"  # or a dead proxy is missed for 30 s

applications:
  - name: llm
    import_path: kvferry.deployments.app:build
    runtime_env: {env_vars: *fast}
    args:
      model: mistralai/Mistral-7B-Instruct-v0.2
      served_model_name: mistral
      engine:
        max_model_len: 4096
      pools:
        gpu:
          device: cuda  # 24 GB or more
          max_num_seqs: 64
          weight: 4  # a replica takes four requests for each one that a Neuron replica takes
          min_replicas: 1
          max_replicas: 4
        inf2:
          device: neuron
          tensor_parallel_size: 2
          max_num_seqs: 16
          block_size: 128
          min_replicas: 1
          max_replicas: 4
        cpu:
          device: cpu
          overflow: true  # only when the others are full or down
          num_cpus: 16
          threads: 16
          max_num_seqs: 8
          kv_cache_size: 2GiB
          min_replicas: 0
          max_replicas: 2
      cache:
        host_size: 16GiB  # on each node, for evicted prefixes; allocated as needed
