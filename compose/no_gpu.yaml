# Asks for no GPU, so the server runs on the CPU, slowly, through graft's emulator.
# Set a small MODEL and DRAFTER in .env.
services:
  vllm:
    deploy: !reset null
