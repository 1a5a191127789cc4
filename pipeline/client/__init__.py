"""Send one request to a server and return a Completion, and probe whether a server is fit for the job.

Only this package knows the servers' JSON. Other packages see the records of `pipeline.core.records`.
"""
