ARG BASE_IMAGE=vllm/vllm-openai:v0.36.0

# The image holds only the experiments that EXPERIMENTS names. Compose overlays mount the others,
# of which it keeps the manifests.
FROM ${BASE_IMAGE} AS chosen
ARG EXPERIMENTS=
COPY experimental /all
RUN mkdir /chosen && cd /all && cp -r __init__.py ${EXPERIMENTS} /chosen/ \
    && for each in */manifest.yaml; do cp "$each" "/chosen/${each%/*}.yaml"; done

FROM ${BASE_IMAGE}
COPY pyproject.toml setup.py LICENSE /opt/graft/
COPY graft /opt/graft/graft
COPY patches /opt/graft/patches
COPY --from=chosen /chosen /opt/graft/experimental

# Editable, so that mounted experiments are found. No package of the base changes its version.
# graft/engine/compiler.py needs these imports, which fail if cuda-core does not fit cuda-bindings.
ARG STOCK=0
RUN uv pip list --system --format freeze > /tmp/base.txt \
    && uv pip install --system --constraint /tmp/base.txt \
        aiohttp "cuda-core>=1" jinja2 matplotlib pytest scipy tabulate tqdm \
    && python3 -c "from cuda.core import ObjectCode, Program, ProgramOptions" \
    && python3 -c "from cuda.bindings import driver, nvrtc" \
    && uv pip install --system --no-deps --no-build-isolation --editable /opt/graft \
    && if [ "${STOCK}" = 1 ]; then graft patch --check; else graft patch; fi

# `graft selftest` runs these.
COPY tests /opt/graft/tests
COPY scripts /opt/graft/scripts

ARG EXPERIMENTS=
ARG FLAGS=
ARG PATCHES=
ARG COMMIT=
ENV GRAFT_STABLE_TOPK=1 \
    GRAFT_BAKED_STOCK=${STOCK} \
    GRAFT_BAKED_EXPERIMENTS=${EXPERIMENTS} \
    GRAFT_BAKED_FLAGS=${FLAGS}
LABEL graft.vllm=0.36.0 \
      graft.patches=${PATCHES} \
      graft.experiments=${EXPERIMENTS} \
      org.opencontainers.image.revision=${COMMIT} \
      org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["graft", "serve"]
