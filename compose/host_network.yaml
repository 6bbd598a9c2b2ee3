# For one server that spans several machines.
# Give --host and --port in VLLM_ARGS, since no port is published.
services:
  vllm:
    network_mode: host
    ports: !reset []
    environment:
      VLLM_HOST_IP:  # this machine's address, where it has several
    healthcheck:
      disable: true  # a headless node serves no HTTP
