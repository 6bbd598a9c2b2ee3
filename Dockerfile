ARG BASE_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${BASE_IMAGE}

COPY pyproject.toml /opt/graft/
COPY graft /opt/graft/graft
COPY patches /opt/graft/patches
# Only the empty package: compose overlays mount the experiments into it.
COPY experimental/__init__.py /opt/graft/experimental/

# Editable, so that mounted experiments are found. No dependency of vLLM's is touched.
RUN uv pip install --system --no-deps --no-build-isolation --editable /opt/graft \
    && graft patch

ENV GRAFT_STABLE_TOPK=1
ENTRYPOINT ["graft", "serve"]
