"""The journal, which keeps resumable streams outside the ingress. It doesn't look inside them."""
