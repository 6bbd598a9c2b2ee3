# Settings come from .env: see .env.example. Overlays in compose/ add experiments.
name: graft

services:
  vllm:
    image: graft:${TAG:-latest}
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai:v0.36.0}
    # The published port leads to 8000, whatever address the config file names.
    command: &command >-
      ${MODEL:-Qwen/Qwen3-8B}
      ${VLLM_CONFIG:+--config /etc/graft/vllm.yaml --host 0.0.0.0 --port 8000}
      ${VLLM_ARGS:-}
    env_file:
      - path: ${COMPOSE_ENV_FILES:-.env}
        required: false
    environment:
      # For `graft check`. It also tells graft to keep blank values, and .env's own names, from vLLM.
      GRAFT_COMPOSE_COMMAND: *command
      GRAFT_DRAFTER: ${DRAFTER:-${GRAFT_DRAFTER:-}}
      GRAFT_DEPTH: ${DEPTH:-${GRAFT_DEPTH:-}}
      GRAFT_CONTROL: /control/control.yaml
      GRAFT_STABLE_TOPK: ${STABLE_TOPK:-${GRAFT_STABLE_TOPK:-1}}
      VLLM_API_KEY: ${API_KEY:-${VLLM_API_KEY:-}}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - ${HOST_IP:-127.0.0.1}:${PORT:-8000}:8000
    volumes:
      - ${MODEL_CACHE:-models}:/root/.cache/huggingface
      - vllm-cache:/root/.cache/vllm
      - triton-cache:/root/.triton
      # The folder, since a single mounted file keeps its old content when an editor replaces it.
      - ./control:/control
      # The user's files. One that is not set becomes /dev/null, and one that is missing is an error.
      - type: bind
        source: ${MODELS_DIR:-/dev/null}
        target: ${MODELS_DIR:-/etc/graft/no-models}
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${LORAS_DIR:-/dev/null}
        target: ${LORAS_DIR:-/etc/graft/no-loras}
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${VLLM_CONFIG:-/dev/null}
        target: /etc/graft/vllm.yaml
        read_only: true
        bind: {create_host_path: false}
    restart: ${RESTART:-on-failure:3}
    ipc: host
    init: true
    stop_grace_period: 30s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        # Not through a proxy that .env names.
        - >-
          import urllib.request as u;
          u.build_opener(u.ProxyHandler({})).open("http://127.0.0.1:8000/health")
      interval: 10s
      timeout: 5s
      start_period: 30m  # the first start downloads the weights and compiles

volumes:
  models:
  vllm-cache:
  triton-cache:
