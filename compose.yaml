# Settings come from .env: see .env.example. Overlays in compose/ add experiments.
name: graft

services:
  vllm:
    image: graft:${TAG:-latest}
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-vllm/vllm-openai:v0.35.0}
    command: ${MODEL:-Qwen/Qwen3-8B} ${VLLM_ARGS:-}
    environment:
      GRAFT_DRAFTER: ${DRAFTER:-}
      GRAFT_DEPTH: ${DEPTH:-}
      GRAFT_CONTROL: /control/control.yaml
      GRAFT_STABLE_TOPK: ${STABLE_TOPK:-1}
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
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/health")
      interval: 10s
      timeout: 5s
      start_period: 30m  # the first start downloads the weights and compiles

volumes:
  models:
  vllm-cache:
  triton-cache:
