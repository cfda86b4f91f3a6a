# Not yet built with Docker. tests/shipping builds a wheel from exactly the files that it copies.
ARG SGLANG_IMAGE=lmsysorg/sglang:v0.5.23
FROM ${SGLANG_IMAGE}

COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE /opt/spectre/
COPY csrc /opt/spectre/csrc
COPY docker /opt/spectre/docker
COPY spectre /opt/spectre/spectre
RUN python3 -m pip install --no-cache-dir --no-deps /opt/spectre \
    && python3 /opt/spectre/docker/add_missing.py \
    && spectre --help

# The target's HTTP port, the drafter's, and the link.
EXPOSE 30000 30001 30009
# In exec form the server itself gets SIGTERM, so a drafter can announce that it is leaving.
ENTRYPOINT ["python3", "-m", "sglang.launch_server"]
