"""The keys in rank 0's store. Those with braces take a follower's rank."""

CLAIMS = "claims/{}"  # how many processes say that they are this rank
JOINED = "joined/{}"  # its fingerprint
STARTING = "starting"  # set by rank 0 once all have joined
LOADED = "loaded/{}"  # rank 0 sets its own too
BEAT = "beat/{}"  # how many collectives it has started, and a number that always changes
ERROR = "error/{}"
CLOSING = "closing"  # set by rank 0 at an unload
LEFT = "left"  # how many followers have heard that
