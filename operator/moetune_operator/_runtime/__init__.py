"""What both reconcilers run on: settings, queues, metrics, kopf and the bucket."""
