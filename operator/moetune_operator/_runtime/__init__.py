"""Provides what both reconcilers need: settings, queues, metrics, kopf and the bucket."""
