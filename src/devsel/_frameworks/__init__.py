"""torch, JAX and dpctl: their names for devices, their memory figures, and the cap."""
