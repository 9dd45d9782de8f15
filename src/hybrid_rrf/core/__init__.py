"""Run the legs, identify, fuse, annotate. Nothing in this package imports a framework."""
