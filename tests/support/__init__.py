"""Models, clusters and simulations that several tests share."""
