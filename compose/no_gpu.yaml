# Asks for no GPU, so the server runs on the emulator. Set a small MODEL and DRAFTER in .env.
services:
  vllm:
    deploy: !reset null
