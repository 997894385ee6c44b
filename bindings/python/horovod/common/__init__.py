"""Code that all framework modules share. Nothing here imports a framework."""
