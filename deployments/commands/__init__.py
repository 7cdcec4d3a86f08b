"""The commands of `kvferry`, each imported only when it runs. `bench` has a folder of its own."""
