"""The shapes of the REST API's replies, which the server and the client share."""
