# Granite 3.1 on the CPU: 1.3 billion parameters, of which a token uses 0.4. It calls tools, and runs on a laptop.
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
      model: ibm-granite/granite-3.1-1b-a400m-instruct
      served_model_name: granite
      engine:
        device: cpu
        max_model_len: 16384
        kv_cache_size: 2GiB  # 43,000 tokens
