"""Local searches that start from the best configs of the Bayesian search."""
