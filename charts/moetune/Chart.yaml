apiVersion: v2
name: moetune
description: Tunes the fused-MoE kernel of vLLM or SGLang on each GPU type, and mounts the configs into serving pods
type: application
# `make crds` writes these two from moetune's own version.
version: "0.2.0"
appVersion: "0.2.0"
kubeVersion: ">=1.29.0-0"
