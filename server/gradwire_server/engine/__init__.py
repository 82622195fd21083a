"""Queues, batches and workers. They run jobs on a back end, and know no op."""
