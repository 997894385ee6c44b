"""What every framework module shares. Nothing here imports a framework."""
