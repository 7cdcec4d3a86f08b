# The text model of Qwen3.5-27B, a hybrid, on one 80 GB GPU a replica or on several smaller ones.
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
      model: Qwen/Qwen3.5-27B
      served_model_name: qwen3.5-27b
      engine:
        max_model_len: 65536
        max_num_seqs: 32  # each holds 150 MiB of recurrent state, and so does each snapshot
      pools:
        gpu:
          device: cuda
          tensor_parallel_size: auto  # the fewest GPUs that hold 50.1 GiB of weights and a useful cache
          min_replicas: 1
          max_replicas: 4
          target_queue_depth: 4  # waiting requests for each replica
      cache:
        host_size: 32GiB  # on each node, for evicted prefixes and snapshots; allocated as needed
