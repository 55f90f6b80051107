"""From a model's config.json to its MoE layers."""
