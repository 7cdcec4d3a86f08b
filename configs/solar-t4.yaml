# Nous-Hermes-2-SOLAR-10.7B on two 16 GB cards, such as T4s or V100s.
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
      model: NousResearch/Nous-Hermes-2-SOLAR-10.7B
      served_model_name: solar
      engine:
        device: cuda
        dtype: float16  # these cards have no bfloat16
        tensor_parallel_size: 2  # 10 GiB of weights on each
        max_model_len: 4096
        max_num_seqs: 32
