"""The MoeTuningJob type: its spec, status, definition and names."""
