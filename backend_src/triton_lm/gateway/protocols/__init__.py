"""The bodies that the routes take and the replies that they give, by family of clients."""
