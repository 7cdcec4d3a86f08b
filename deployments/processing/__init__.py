"""The one form of a request and of its reply, which every protocol reads into and writes from."""
