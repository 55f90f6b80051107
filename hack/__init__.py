"""Local clusters for the demo and the tests. Not part of the product."""
