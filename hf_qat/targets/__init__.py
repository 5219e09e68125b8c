"""The runtimes that models are trained for. An export copies the codes and scales, and never requantizes."""
