"""The Kubernetes operator. It has no public Python interface: use the resource and the chart."""
