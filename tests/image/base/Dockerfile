# Adds to a plain base the settings by which NVIDIA's images hide other packages, in a form that cannot go unnoticed.
ARG BASE
FROM ${BASE}
COPY files /opt/base
COPY pip.conf /etc/pip.conf
ENV PYTHONPATH=/opt/base: PIP_CONSTRAINT=/opt/base/constraint.txt PIP_NO_BUILD_ISOLATION=0
ENV LD_LIBRARY_PATH=/opt/base TRITON_PTXAS_PATH=/opt/base/ptxas
