"""The saved format: tensor names, the config that describes them, and the writer."""
