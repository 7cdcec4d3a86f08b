"""The Serve graph, its protocols and the command line."""
