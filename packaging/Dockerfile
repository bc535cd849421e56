# After scripts/package: docker build --file packaging/Dockerfile --tag lockstep dist
# Its glibc must be as new as that of the machine that made the archive.
ARG BASE=debian:13-slim

FROM $BASE AS unpack
ARG FLAVOUR=cuda13
ARG LIBRARIES="nvidia-cublas>=13,<14 nvidia-nccl-cu13"
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
ADD lockstep-*-$FLAVOUR.tar.gz /archive/
# Of cuBLAS, lockstep uses only cuBLASLt.
RUN mv /archive/* /opt/lockstep && pip3 install --target /wheels $LIBRARIES && \
    rm /wheels/nvidia/*/lib/libcublas.so.* /wheels/nvidia/*/lib/libnvblas.so.* && \
    mv /wheels/nvidia/*/lib/*.so.* /opt/lockstep/lib/lockstep/ && \
    mv /wheels/nvidia_*.dist-info /opt/lockstep/share/doc/lockstep/licences/

FROM $BASE
COPY --from=unpack /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=unpack /opt/lockstep /opt/lockstep
# Some Kubernetes clusters mount the driver in /usr/local/nvidia.
ENV PATH=/opt/lockstep/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["lockstep", "serve", "--host", "0.0.0.0"]
