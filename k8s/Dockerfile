# From the repository's root: docker build -f k8s/Dockerfile -t histotune .
# One image serves Ray's head, its CPU and GPU workers, and MLflow. torch's wheels bring their own CUDA libraries.
FROM python:3.14-slim-trixie

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /app

# The base image has no bytecode for the standard library, and user 1000 cannot write it, so every worker process would
# compile what it imports. pip compiles the packages that it installs.
RUN python -m compileall -q -x '/(test|site-packages)/' /usr/local/lib/python3.14

# Most of the image's size, in a layer that a change to the code leaves alone.
COPY constraints.txt ./
RUN pip install -c constraints.txt torch torchvision

COPY LICENSE README.md pyproject.toml ./
COPY platform platform
COPY searches searches
RUN pip install -c constraints.txt ".[s3,postgres,onnx]" && pip check

# Without ray_bootstrap_config.yaml, a Ray head asks the clouds' metadata addresses where it runs.
RUN useradd --uid 1000 --user-group --create-home histotune \
    && install -d -o histotune -g histotune /histotune \
    && echo '{}' > /home/histotune/ray_bootstrap_config.yaml

# Set here, they also reach the containers that KubeRay adds.
ENV HOME=/home/histotune \
    HISTOTUNE_HOME=/histotune \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
# Some clusters mount the GPU driver here, and tell the container nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

USER 1000:1000
CMD ["histotune", "--help"]
