"""The types that describe a MoE layer, its kernel's configs and a benchmark of them."""
