# ONNX Runtime has no musl build, so the base is Debian.
ARG BASE=docker.io/library/node:26-trixie-slim
# The provider is built against CUDA 13.0 and cuDNN 9, although its installer calls it cuda12: see docs/docker.md.
ARG CUDA_BASE=docker.io/nvidia/cuda:13.0.2-cudnn-runtime-ubuntu24.04
# The stage that the image is finished from: cpu or cuda.
ARG DEVICE=cpu

FROM ${BASE} AS manifest
WORKDIR /app
# Without this, installing onnxruntime-node downloads CUDA libraries.
ENV ONNXRUNTIME_NODE_INSTALL=skip
COPY package.json package-lock.json ./

FROM manifest AS build
RUN npm ci --no-audit --no-fund
COPY tsconfig.json ./
COPY src src
RUN npm run build && rm dist/.tsbuildinfo

FROM manifest AS dependencies
# Both native packages ship binaries for every platform that they support.
RUN npm ci --omit=dev --no-audit --no-fund \
  && architecture="$(node --print process.arch)" \
  && find node_modules/onnxruntime-node/bin -mindepth 3 -maxdepth 3 ! -path "*/linux/${architecture}" -exec rm -r {} + \
  && find node_modules/onnxruntime-node/bin -type d -empty -delete \
  && find node_modules/bufferutil/prebuilds -mindepth 1 -maxdepth 1 ! -name "linux-${architecture}" -exec rm -r {} +

FROM dependencies AS cuda-dependencies
RUN ONNXRUNTIME_NODE_INSTALL=cuda12 node node_modules/onnxruntime-node/script/install.js \
  && rm node_modules/onnxruntime-node/bin/*/linux/x64/libonnxruntime_providers_tensorrt.so

FROM ${CUDA_BASE} AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends libatomic1 && rm -r /var/lib/apt/lists/*
WORKDIR /app
COPY --from=manifest /usr/local/bin/node /usr/local/bin/node
COPY --from=cuda-dependencies /app/node_modules node_modules
# Fails the build if the base lacks a library that the provider links to. The driver's comes only at run time.
RUN node --version \
  && cd node_modules/onnxruntime-node/bin/*/linux/x64 \
  && LD_LIBRARY_PATH="$PWD:$LD_LIBRARY_PATH" ldd libonnxruntime_providers_cuda.so > /tmp/links \
  && ! grep --invert-match 'libcuda\.so' /tmp/links | grep 'not found'
ENV EAGERD_GPU=cuda

FROM ${BASE} AS cpu
WORKDIR /app
COPY --from=dependencies /app/node_modules node_modules

FROM ${DEVICE}
COPY --from=build /app/dist dist
COPY package.json openapi.yaml ./
# A new volume takes its owner from the folder that it is mounted on.
RUN install --directory --owner=1000 --group=1000 /data

ENV NODE_ENV=production ORT_DISABLE_TELEMETRY=1 EAGERD_HOST=0.0.0.0 EAGERD_PORT=8080 EAGERD_DATA_DIR=/data
# The base's `node` user, by number, so that Kubernetes can tell that it is not root.
USER 1000:1000
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s CMD ["node", "/app/dist/server/health-check.js"]
ENTRYPOINT ["node", "/app/dist/server/cli.js"]
CMD ["serve"]
