# Stands in for an engine's image: it has a Python of its own, and neither moetune nor our Ray.
ARG BASE
FROM ${BASE}
COPY python /opt/python
ENV PATH=/opt/python/bin:/usr/bin:/bin PYTHONPATH=/image/own
