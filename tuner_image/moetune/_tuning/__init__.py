"""The use cases: tune, compare backends, verify a server, and replay a recording."""
