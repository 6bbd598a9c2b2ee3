# For one server that spans several machines.
# Give --host and --port in VLLM_ARGS, since no port is published.
services:
  vllm:
    # Here the config file's host and port hold.
    command: ${MODEL:-Qwen/Qwen3-8B} ${VLLM_CONFIG:+--config /etc/graft/vllm.yaml} ${VLLM_ARGS:-}
    network_mode: host
    ports: !reset []
    environment:
      VLLM_HOST_IP:  # this machine's address, where it has several
    healthcheck:
      disable: true  # a headless node serves no HTTP
