"""From a request to a Completion: the wire, the probe, and the pool of servers. No wire dictionary leaves here."""
